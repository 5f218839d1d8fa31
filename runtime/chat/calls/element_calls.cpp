#include "runtime/chat/calls/element_calls.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/chat/calls/literal_calls.h"
#include "runtime/constraint/schema.h"

namespace hotrow {
namespace {

class ElementCallReader final : public CallReader {
 public:
  explicit ElementCallReader(const CallFormat& format) : format_(format), markers_(format.markers) {}

  Status read(std::string_view text) override {
    text_ = text;
    for (;;) {
      if (const Stop stop = (this->*step_)()) return *stop;
    }
  }

 private:
  using Stop = std::optional<Status>;  // empty if the next step can go on

  std::string_view rest() const { return text_.substr(at_); }

  Stop go_to(Stop (ElementCallReader::*step)()) {
    step_ = step;
    return std::nullopt;
  }

  bool take(std::string_view marker) {
    at_ = std::min(text_.find_first_not_of(white_space, at_), text_.size());
    if (!rest().starts_with(marker)) return false;
    at_ += marker.size();
    return true;
  }

  // After take() has found none of them.
  Status await(std::initializer_list<std::string_view> markers) const {
    const auto may_come = [&](std::string_view marker) { return marker.starts_with(rest()); };
    return std::ranges::any_of(markers, may_come) ? Status::open : Status::malformed;
  }

  Status await_name() const { return rest().size() < max_name_bytes ? Status::open : Status::malformed; }

  Stop start_name() {
    if (!take(markers_.name_start)) return await({markers_.name_start});
    if (markers_.name_start.empty() && rest().empty()) return Status::open;  // more white space may come
    return go_to(&ElementCallReader::read_name);
  }

  Stop read_name() {
    const std::string_view head = rest().substr(0, max_name_bytes);
    const size_t size = markers_.name_end.empty() ? head.find_first_of(std::string{' ', '\n', '<', control_start})
                                                  : head.find(markers_.name_end);
    if (size == head.npos) return await_name();
    name_ = head.substr(0, size);
    at_ += size + markers_.name_end.size();
    const auto tool = format_.tools.find(name_);
    if (tool == format_.tools.end()) return Status::malformed;
    parameters_ = &tool->second;
    arguments_ = "{";
    return go_to(&ElementCallReader::start_key);
  }

  // Some models leave out the call's own end.
  Stop start_key() {
    if (take(markers_.key_start)) return go_to(&ElementCallReader::read_key);
    if (rest().starts_with(markers_.end) || (!markers_.call_end.empty() && take(markers_.call_end))) {
      arguments_ += '}';
      return Status::complete;
    }
    return await({markers_.key_start, markers_.call_end, markers_.end});
  }

  Stop read_key() {
    const size_t size = rest().substr(0, max_name_bytes).find(markers_.key_end);
    if (size == std::string_view::npos) return await_name();
    const std::string_view key = rest().substr(0, size);
    const auto named = parameters_->find(key);
    types_ = named != parameters_->end() ? named->second : Types::all;
    arguments_ += arguments_.size() > 1 ? ", \"" : "\"";
    append_escaped(arguments_, key);
    arguments_ += "\": ";
    at_ += size + markers_.key_end.size();
    return go_to(&ElementCallReader::start_value);
  }

  Stop start_value() {
    if (!markers_.string_flag.empty()) {
      const bool is_string = take(markers_.string_flag);
      if (!is_string && !take(markers_.json_flag)) return await({markers_.string_flag, markers_.json_flag});
      types_ = is_string ? Types::string : Types::all;
    } else if (!markers_.value_start.empty() && !take(markers_.value_start)) {
      return await({markers_.value_start});
    }
    if (format_.syntax->pads_values) {
      if (rest().empty()) return Status::open;
      if (rest().starts_with('\n')) ++at_;
    }
    unwritten_ = at_;
    is_string_open_ = false;
    return go_to(&ElementCallReader::read_value);
  }

  Stop read_value() {
    const size_t found = text_.find(markers_.value_end, at_);
    at_ = found != text_.npos ? found : text_.size() - unfinished_marker(rest(), markers_.value_end);
    std::string_view value = text_.substr(unwritten_, at_ - unwritten_);
    if (format_.syntax->pads_values && value.ends_with('\n')) value.remove_suffix(1);
    if (found == text_.npos) {
      if (is_string_open_ || must_be_string(value)) add_to_string(value);
      return Status::open;
    }
    if (is_string_open_ || !add_other_type(value)) {
      add_to_string(value);
      arguments_ += '"';
    }
    at_ += markers_.value_end.size();
    return go_to(&ElementCallReader::start_key);
  }

  bool must_be_string(std::string_view start) const {
    constexpr size_t longest_word = 16;  // "false", with white space
    constexpr unsigned string_or_word = Types::string | Types::null | Types::boolean;
    return types_ == Types::string || ((types_ & ~string_or_word) == 0 && start.size() > longest_word);
  }

  void add_to_string(std::string_view part) {
    if (!std::exchange(is_string_open_, true)) arguments_ += '"';
    append_escaped(arguments_, part);
    unwritten_ += part.size();
  }

  // A parameter that cannot be a string keeps the type that the model gave it, even a wrong one.
  bool add_other_type(std::string_view text) {
    const std::optional<OrderedJson> value = must_be_string(text) ? std::nullopt : parse_literal(text);
    if (!value || ((types_ & Types::string) != 0 && (value->is_string() || (Types::of(*value) & types_) == 0)))
      return false;
    arguments_ += dump_spaced(*value);
    return true;
  }

  const CallFormat& format_;
  const CallMarkers<std::string>& markers_;
  std::string_view text_;
  Stop (ElementCallReader::*step_)() = &ElementCallReader::start_name;
  const ParameterTypes* parameters_ = nullptr;
  // Of the value that is being read.
  unsigned types_ = Types::all;
  size_t unwritten_ = 0;
  bool is_string_open_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_element_call(const CallFormat& format) {
  return std::make_unique<ElementCallReader>(format);
}

}  // namespace hotrow

#include "runtime/tokenizer/tokenizer_document.h"

#include <fmt/core.h>

#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr size_t max_tokenizer_bytes = 1 * GiB;  // StringList has 32-bit offsets

[[noreturn]] void fail(const std::string& problem) { throw Error(problem, damaged_tokenizer_fix); }

[[noreturn]] void fail_merge(size_t rank) { fail(fmt::format("merge {} is not a pair of tokens", rank)); }

// Receives the parser's events, and diverts the content of model.vocab and model.merges.
class DocumentBuilder {
 public:
  explicit DocumentBuilder(TokenizerDocument& document) : document_(document) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }  // JSON text has none
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool end_object() { return close(); }

  bool key(std::string& name) {
    key_ = name;
    return true;
  }

  bool number_unsigned(uint64_t value) {
    if (place_ != Place::vocabulary) return add(value);
    document_.spellings.push_back(key_);
    document_.ids.push_back(checked_token_id(static_cast<int64_t>(value)));
    return true;
  }

  bool string(std::string& value) {
    if (place_ == Place::merge_pair) {
      document_.merge_parts.push_back(value);
    } else if (place_ == Place::merges) {
      add_merge_line(value, document_.merge_parts);
      merges_ = document_.merge_parts.size() / 2;
    } else {
      add(value);
    }
    return true;
  }

  bool start_array(size_t /*size*/) {
    if (place_ != Place::merges) return open(Json::array());
    place_ = Place::merge_pair;
    return true;
  }

  bool end_array() {
    if (place_ != Place::merge_pair) return close();
    if (document_.merge_parts.size() != 2 * (merges_ + 1)) fail_merge(merges_);
    ++merges_;
    place_ = Place::merges;
    return true;
  }

  template <class Exception>
  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Exception& error) {
    throw error;
  }

 private:
  enum class Place { settings, vocabulary, merges, merge_pair };

  Json& next_value() {
    if (place_ == Place::vocabulary) fail(fmt::format("the id of token \"{:.100}\" is not a natural number", key_));
    if (place_ != Place::settings) fail_merge(merges_);
    if (open_.empty()) return document_.settings;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool add(Json value) {
    next_value() = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (open_.size() == max_json_depth) fail(fmt::format("JSON is nested more than {} levels deep", max_json_depth));
    Json& value = next_value() = std::move(container);
    if (open_.size() == 1) in_model_ = key_ == "model" && value.is_object();
    if (open_.size() == 2 && in_model_) {
      if (key_ == "vocab" && value.is_object()) place_ = Place::vocabulary;
      if (key_ == "merges" && value.is_array()) place_ = Place::merges;
    }
    open_.push_back(&value);
    return true;
  }

  bool close() {
    place_ = Place::settings;
    open_.pop_back();
    return true;
  }

  TokenizerDocument& document_;
  std::vector<Json*> open_;  // the containers being filled, outermost first
  std::string key_;
  Place place_ = Place::settings;
  bool in_model_ = false;
  size_t merges_ = 0;
};

}  // namespace

TokenizerDocument::TokenizerDocument(std::string_view text) {
  if (text.size() > max_tokenizer_bytes)
    fail(fmt::format("{} is too large for a tokenizer", format_bytes(text.size())));
  DocumentBuilder builder(*this);
  Json::sax_parse(text, &builder);
}

Token checked_token_id(int64_t id) {
  if (id < 0 || id >= token_id_limit) fail(fmt::format("token id {} is outside 0 to {}", id, token_id_limit - 1));
  return static_cast<Token>(id);
}

void add_merge_line(std::string_view line, StringList& parts) {
  if (line.starts_with("#version")) return;
  const size_t space = line.find(' ');
  if (space == line.npos || space != line.rfind(' ')) fail_merge(parts.size() / 2);
  parts.push_back(line.substr(0, space));
  parts.push_back(line.substr(space + 1));
}

}  // namespace hotrow

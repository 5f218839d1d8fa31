#pragma once

#include <fmt/core.h>

#include <type_traits>

#include "runtime/base/json.h"

namespace hotrow {

// Builds a nlohmann tree from its parser's events, and stops at the limits. Depth needs one, since copying and printing
// a tree recurse. The parser's own callback could count it, but in quadratic time.
template <class Tree>
class JsonBuilder {
 public:
  explicit JsonBuilder(size_t max_values = SIZE_MAX) : max_values_(max_values) {}

  // If it returns false, problem() says why.
  bool parse(std::string_view text) { return Json::sax_parse(text, this); }
  const std::string& problem() const { return problem_; }
  Tree take() { return std::move(root_); }

  // For the parser.
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& text) {
    const bool is_integer = text.find_first_not_of("-0123456789") == text.npos;
    if (is_integer && !std::is_same_v<Tree, Json>) {  // see long_integer()
      return add(Tree::binary(std::vector<uint8_t>(text.begin(), text.end())));
    }
    return add(value);
  }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(const Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Tree::object()); }
  bool start_array(size_t /*size*/) { return open(Tree::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    last_ = &(*open_.back())[std::move(name)];  // of equal keys, the last value is kept, in the first one's place
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    std::string_view detail = error.what();
    detail.remove_prefix(detail.find(' ') + 1);             // the library's "[json.exception...]" tag
    detail = detail.substr(0, detail.find("; last read"));  // which may be long, or not UTF-8
    return fail(fmt::format("invalid JSON: {:.200}", detail));
  }

 private:
  bool fail(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  bool add(Tree value) {
    if (++values_ > max_values_) return fail(fmt::format("JSON has more than {} values", max_values_));
    if (!open_.empty() && open_.back()->is_array()) last_ = &open_.back()->emplace_back();
    *last_ = std::move(value);
    return true;
  }

  bool open(Tree empty) {
    if (open_.size() == max_json_depth) {
      return fail(fmt::format("JSON is nested more than {} levels deep", max_json_depth));
    }
    if (!add(std::move(empty))) return false;
    open_.push_back(last_);
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  size_t max_values_;
  size_t values_ = 0;
  Tree root_;
  Tree* last_ = &root_;      // the place of the value that is being read
  std::vector<Tree*> open_;  // the arrays and objects around it
  std::string problem_;
};

}  // namespace hotrow

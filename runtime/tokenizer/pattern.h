#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace hotrow {

// A fixed string or a regular expression to look for in valid UTF-8. Cheap to copy, and safe to share between threads.
class Pattern {
 public:
  using Visit = std::function<void(std::string_view segment, bool matched)>;

  static Pattern literal(std::string_view text);
  static Pattern regex(std::string_view source);

  // Cuts all of `text` into matches and the gaps between them, in order. Only a match can be empty.
  void segment(std::string_view text, const Visit& visit) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  struct Compiled;
  explicit Pattern(Compiled compiled);

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace hotrow

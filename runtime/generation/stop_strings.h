#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/tokenizer/tokenizer.h"

namespace hotrow {

// Ends a text before the first of some strings, and holds back what may be the start of one. A control token has no
// text, but matches where a string spells it, as in "<|im_start|>user".
class StopStrings {
 public:
  // `stops` are valid UTF-8. Empty ones are ignored.
  StopStrings(const Tokenizer& tokenizer, const std::vector<std::string>& stops);

  // Each returns the text that is now certain. After a match, that is nothing.
  std::string push(std::string_view text);
  std::string push_control(Token token);
  std::string finish();

  // The index in `stops` of the one that was found.
  std::optional<size_t> match() const { return match_; }
  // The index of one that is this control token alone.
  std::optional<size_t> find(Token control) const;

  // Positions in all that was pushed. They are equal unless text is held back, or was cut off by a match.
  size_t pushed() const { return pushed_; }
  size_t released() const { return released_; }

 private:
  struct Needle {
    std::string bytes;
    size_t stop;
  };

  std::string release(size_t size);

  std::vector<Needle> needles_;
  bool spells_controls_ = false;
  std::string held_;
  size_t pushed_ = 0;
  size_t released_ = 0;
  std::optional<size_t> match_;
};

}  // namespace hotrow

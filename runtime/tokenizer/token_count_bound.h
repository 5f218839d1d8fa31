#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/base/function_ref.h"

namespace hotrow {

// Tells that a word has many tokens without merging it, which for a huge one takes seconds.
class TokenCountBound {
 public:
  TokenCountBound();

  void add_token(std::string_view spelling);
  // No more than the tokens of `word`. Counting stops at `enough`, or at a character that is not `encodable`: those
  // may be dropped or fused.
  size_t least_tokens(std::string_view word, size_t enough, FunctionRef<bool(std::string_view)> encodable) const;

 private:
  std::vector<uint32_t> longest_;  // [hash of four bytes] bytes in the longest token that starts with them
};

}  // namespace hotrow

#pragma once

#include <optional>

#include "runtime/base/token.h"
#include "runtime/tokenizer/string_list.h"

namespace hotrow {

// Tables are indexed by id, so ids are bounded. The largest published vocabularies are a sixteenth of this.
constexpr Token token_id_limit = 1 << 22;

// Tokens as the model file spells them, in the file's order. Ids may have gaps.
class TokenTable {
 public:
  TokenTable(StringList spellings, std::vector<Token> ids);  // of equal length

  std::optional<Token> find(std::string_view spelling) const;
  size_t entries() const { return ids_.size(); }
  std::string_view spelling(size_t entry) const { return spellings_[entry]; }
  Token id(size_t entry) const { return ids_[entry]; }

 private:
  size_t bucket_of(std::string_view spelling) const;

  StringList spellings_;
  std::vector<Token> ids_;
  std::vector<uint32_t> buckets_;  // open addressing: an entry, or `vacant`
};

}  // namespace hotrow

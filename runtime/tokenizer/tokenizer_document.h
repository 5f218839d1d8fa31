#pragma once

#include "runtime/base/json.h"
#include "runtime/tokenizer/token_table.h"

namespace hotrow {

constexpr const char* damaged_tokenizer_fix = "download the model's tokenizer files again";

// A parsed tokenizer.json. Its two large tables are kept flat: as JSON values they would take ten times the memory.
struct TokenizerDocument {
  // Throws an Error that does not name the file, or a Json::exception.
  explicit TokenizerDocument(std::string_view text);

  Json settings;  // everything else; model.vocab and model.merges are empty
  StringList spellings;
  std::vector<Token> ids;  // [spellings]
  StringList merge_parts;  // left, right, left, right... in order of rank
};

Token checked_token_id(int64_t id);
// Appends the two parts of a merge written as "left right". A "#version" line has none.
void add_merge_line(std::string_view line, StringList& parts);

}  // namespace hotrow

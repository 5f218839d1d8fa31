#pragma once

#include "runtime/tokenizer/pipeline.h"

namespace hotrow {

// What a family of byte-level tokenizers does before it merges. GGUF stores only a name for it, in tokenizer.ggml.pre.
struct SplitRule {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each cuts the words of the one before into its matches and the gaps
  bool composes = false;              // the text is brought to NFC first
  bool ignore_merges = false;
  bool adds_bos = false;  // unless the file says otherwise
};

// Null for an unknown name.
const SplitRule* find_split_rule(std::string_view name);
// Adds the rule's normalizer and pre-tokenizers. The last of those respells words in the byte alphabet.
void add_split_rule(const SplitRule& rule, Pipeline& pipeline);

}  // namespace hotrow

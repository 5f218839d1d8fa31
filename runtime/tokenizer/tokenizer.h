#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/base/token.h"

namespace hotrow {

struct AddedToken;
struct Pipeline;

struct EncodeOptions {
  bool add_special = true;    // the post-processor's BOS and the like
  bool parse_special = true;  // if false, control tokens spelled in the text are ordinary text
  // If set, a text of far more tokens throws PromptTooLong, in a time that does not depend on the text's length. One
  // that is only somewhat too long is still returned whole.
  std::optional<size_t> context;
};

// Turns text into the ids that the tokenizers library gives, and ids into bytes. Safe to share between threads.
class Tokenizer {
 public:
  // `origin` names the document in errors. A step that is not implemented is refused by name.
  static Tokenizer from_json(std::string_view tokenizer_json, std::string_view origin);
  // From the files of a folder that has no tokenizer.json, which `origin` names. The last may be empty.
  static Tokenizer from_vocabulary_files(std::string_view vocab_json, std::string_view merges_txt,
                                         std::string_view tokenizer_config_json, std::string_view origin);
  explicit Tokenizer(Pipeline pipeline);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `text` must be valid UTF-8.
  std::vector<Token> encode(std::string_view text, EncodeOptions options = {}) const;
  // Throws PromptTooLong if even the longest tokens could not fit a text of this size into the context.
  void require_room(size_t text_bytes, size_t context) const;

  // The raw bytes of a token, which may be part of a character. Empty for an id with no token.
  std::string_view piece(Token token) const;
  bool has_token(Token token) const;
  bool is_control(Token token) const;
  // By the spelling in the model file, such as "<|im_end|>" or "Ġthe".
  std::optional<Token> find(std::string_view content) const;
  const std::vector<AddedToken>& added_tokens() const;
  // The largest id plus one.
  size_t size() const;
  // Whether decoding drops a space at the start of a text, which encoding put there.
  bool strips_leading_space() const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace hotrow

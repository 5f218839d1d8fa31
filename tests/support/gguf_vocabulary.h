#pragma once

#include "runtime/model/documents.h"
#include "runtime/model/end_tokens.h"
#include "runtime/tokenizer/gguf_tokenizer.h"

namespace hotrow::test {

struct GgufToken {
  std::string spelling;
  float type = 1;  // 3 is control, 4 user-defined, 5 unused
  float score = 0;
};

// A GGUF file with only a vocabulary. Its numbers are all f32, which the parser takes for any.
class GgufVocabulary {
 public:
  GgufVocabulary(std::string_view model, const std::vector<GgufToken>& tokens) {
    set("tokenizer.ggml.model", model);
    start_list("tokenizer.ggml.tokens", string_type, tokens.size());
    for (const GgufToken& token : tokens) put_text(token.spelling);
    start_list("tokenizer.ggml.token_type", float_type, tokens.size());
    for (const GgufToken& token : tokens) put(token.type);
    start_list("tokenizer.ggml.scores", float_type, tokens.size());
    for (const GgufToken& token : tokens) put(token.score);
  }

  GgufVocabulary& set(std::string_view key, std::string_view text) {
    start_key(key, string_type);
    put_text(text);
    return *this;
  }

  GgufVocabulary& set(std::string_view key, float number) {
    start_key(key, float_type);
    put(number);
    return *this;
  }

  GgufVocabulary& set_merges(const std::vector<std::string>& merges) {
    start_list("tokenizer.ggml.merges", string_type, merges.size());
    for (const std::string& merge : merges) put_text(merge);
    return *this;
  }

  GgufHeader header() const { return {bytes_of(content_), "tiny.gguf"}; }
  Tokenizer tokenizer(Reporter&& reporter = {}) const { return gguf_tokenizer(header(), reporter); }
  std::vector<Token> end_tokens() const {
    GgufVocabulary whole = *this;
    whole.set_merges({});
    return hotrow::end_tokens({.documents = {{gguf_document, whole.content_}}}, whole.tokenizer());
  }

 private:
  static constexpr uint32_t float_type = 6, string_type = 8, list_type = 9;

  template <class T>
  void put(T value) {
    content_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put_text(std::string_view text) {
    put<uint64_t>(text.size());
    content_ += text;
  }

  void start_key(std::string_view key, uint32_t type) {
    ++content_[16];  // the low byte of the key count
    put_text(key);
    put(type);
  }

  void start_list(std::string_view key, uint32_t type, uint64_t count) {
    start_key(key, list_type);
    put(type);
    put(count);
  }

  std::string content_ = "GGUF\3" + std::string(19, '\0');
};

}  // namespace hotrow::test

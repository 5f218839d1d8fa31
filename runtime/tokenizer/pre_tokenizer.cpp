#include "runtime/tokenizer/pre_tokenizer.h"

#include "runtime/tokenizer/byte_alphabet.h"

namespace hotrow {
namespace {

bool joins(Delimiter delimiter, bool left_is_delimiter, bool right_is_delimiter) {
  switch (delimiter) {
    case Delimiter::merged_with_previous:
      return right_is_delimiter && !left_is_delimiter;
    case Delimiter::merged_with_next:
      return left_is_delimiter && !right_is_delimiter;
    case Delimiter::contiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

void split_word(Word word, const Pattern& pattern, Delimiter delimiter, bool invert, const WordHandler& handle) {
  size_t start = 0, end = 0;  // of the word being gathered
  bool after_delimiter = false;
  const auto flush = [&] {
    if (end > start) handle({word.text.substr(start, end - start), word.starts_input && start == 0});
    start = end;
  };
  pattern.segment(word.text, [&](std::string_view segment, bool matched) {
    const bool is_delimiter = matched != invert;
    if (!joins(delimiter, after_delimiter, is_delimiter)) flush();
    end += segment.size();
    if (is_delimiter && delimiter == Delimiter::removed) start = end;
    after_delimiter = is_delimiter;
  });
  flush();
}

}  // namespace

PreTokenizer split_on(Pattern pattern, Delimiter delimiter, bool invert) {
  return [pattern = std::move(pattern), delimiter, invert](Word word, const WordHandler& handle) {
    split_word(word, pattern, delimiter, invert, handle);
  };
}

PreTokenizer split_digits(bool individually) {
  // In this step alone the tokenizers library knows the numbers that Unicode 17 added.
  return split_on(Pattern::regex(R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])"),
                  individually ? Delimiter::isolated : Delimiter::contiguous);
}

PreTokenizer split_punctuation(Delimiter delimiter) {
  return split_on(Pattern::regex(R"([\p{P}$+<=>^`|~])"), delimiter);
}

PreTokenizer byte_level(bool prefix_space, bool split) {
  return [words = Pattern::regex(gpt2_words), prefix_space, split](Word word, const WordHandler& handle) {
    std::string prefixed;
    if (prefix_space && !word.text.starts_with(' ')) word.text = prefixed.append(" ").append(word.text);
    const auto respell = [&](Word part) { handle({to_byte_alphabet(part.text), part.starts_input}); };
    split ? split_word(word, words, Delimiter::isolated, false, respell) : respell(word);
  };
}

PreTokenizer metaspace(std::string marker, SpacePrefix prefix, bool split) {
  const Pattern spaces = Pattern::literal(" "), markers = Pattern::literal(marker);
  return [spaces, markers, marker = std::move(marker), prefix, split](Word word, const WordHandler& handle) {
    std::string marked = spaces.replace(word.text, marker);
    const bool wants_prefix = prefix == SpacePrefix::always || (prefix == SpacePrefix::first && word.starts_input);
    if (wants_prefix && !marked.starts_with(marker)) marked.insert(0, marker);
    word.text = marked;
    split ? split_word(word, markers, Delimiter::merged_with_next, false, handle) : handle(word);
  };
}

}  // namespace hotrow

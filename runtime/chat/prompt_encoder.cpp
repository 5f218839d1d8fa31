#include "runtime/chat/prompt_encoder.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/tokenizer/added_tokens.h"
#include "runtime/tokenizer/prompt_limit.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

// Some vocabularies add runs of white space or plain words, which a template's use does not make markers.
bool looks_like_marker(std::string_view spelling) {
  return spelling.size() > 2 && spelling.find_first_of("<[") != spelling.npos;
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer, std::string_view template_text) : tokenizer_(&tokenizer) {
  for (const AddedToken& token : tokenizer.added_tokens()) {
    const std::string& spelling = token.content;
    const bool is_used = looks_like_marker(spelling) && jinja::find(template_text, spelling) != spelling.npos;
    if (spelling.empty() || (!token.control && !is_used)) continue;
    by_spelling_.emplace(spelling, token.id);
    first_bytes_.set(static_cast<uint8_t>(spelling[0]));
    if (spelling != "<unk>") reserved_.insert(token.id);  // which any rare character may become
  }
}

PromptEncoder::Spellings PromptEncoder::find_spellings(const jinja::Text& text) const {
  Spellings found;
  const std::string_view bytes = text.bytes();
  for (size_t start = 0; start < bytes.size(); ++start) {
    if (!first_bytes_[static_cast<uint8_t>(bytes[start])]) continue;
    for (size_t size = 1; start + size <= bytes.size(); ++size) {
      const std::string_view candidate = bytes.substr(start, size);
      const auto next = by_spelling_.lower_bound(candidate);
      if (next == by_spelling_.end() || !next->first.starts_with(candidate)) break;
      if (next->first.size() > size) continue;
      size_t own = 0;
      while (own < size && text.origin(start + own) == jinja::Origin::own) ++own;
      // A cut beside the request's text cannot be inside a token of the template's.
      own == size ? found.own.push_back(next->second)
                  : found.cuts.push_back(start + (own > 0 ? own : first_character(candidate).size));
    }
  }
  std::sort(found.cuts.begin(), found.cuts.end());
  return found;
}

// SentencePiece puts a space before every text. A line break, which merges with nothing, takes it instead.
std::vector<Token> PromptEncoder::encode_continuation(std::string_view text, EncodeOptions as_written) const {
  if (tokenizer_->strips_leading_space()) {
    const std::vector<Token> line = tokenizer_->encode("\n", as_written);
    const std::vector<Token> both = tokenizer_->encode('\n' + std::string(text), as_written);
    const auto [unmatched, rest] = std::mismatch(line.begin(), line.end(), both.begin(), both.end());
    if (unmatched == line.end()) return {rest, both.end()};
  }
  return tokenizer_->encode(text, as_written);
}

// Text that is cut in two can be neither matched as an added token nor merged into one.
std::vector<Token> PromptEncoder::encode(const jinja::Text& text, std::optional<size_t> context) const {
  if (context) tokenizer_->require_room(text.size(), *context);
  const EncodeOptions as_written{.add_special = false, .context = context};
  Spellings spellings = find_spellings(text);
  spellings.cuts.push_back(text.size());
  std::vector<Token> tokens;
  size_t done = 0;
  for (const size_t cut : spellings.cuts) {
    const std::string_view part = text.bytes().substr(done, cut - done);
    const std::vector<Token> more =
        done == 0 ? tokenizer_->encode(part, as_written) : encode_continuation(part, as_written);
    tokens.insert(tokens.end(), more.begin(), more.end());
    if (context) require_countable(tokens.size(), *context);
    done = cut;
  }

  // A normalizer can make a spelling out of other characters, and a token of one character cannot be cut.
  auto expected = spellings.own.begin();
  for (const Token token : tokens) {
    if (!reserved_.contains(token)) continue;
    expected = std::find(expected, spellings.own.end(), token);
    if (expected == spellings.own.end()) {
      throw UsageError(fmt::format("text in the conversation would be read as the control token {}", token),
                       fmt::format("remove what looks like \"{}\" from it", tokenizer_->piece(token)));
    }
    ++expected;
  }
  return tokens;
}

}  // namespace hotrow

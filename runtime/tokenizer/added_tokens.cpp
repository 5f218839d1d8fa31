#include "runtime/tokenizer/added_tokens.h"

#include <algorithm>

#include "runtime/tokenizer/pattern.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

// Unicode's White_Space property.
bool is_space(char32_t code) {
  constexpr std::u32string_view others = U" \x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= '\t' && code <= '\r') || (code >= 0x2000 && code <= 0x200A) || others.find(code) != others.npos;
}

size_t leading_space(std::string_view text) {
  size_t size = 0;
  for (Character next; is_space((next = first_character(text.substr(size))).code);) size += next.size;
  return size;
}

std::string_view without_trailing_space(std::string_view text) {
  for (Character last; is_space((last = last_character(text)).code);) text.remove_suffix(last.size);
  return text;
}

bool is_word_character(Character character) {
  static const Pattern word = Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}])");
  std::string text;
  append_character(text, character.code);
  return word.replace(text, "").empty();
}

bool touches_word(std::string_view before, std::string_view after) {
  return is_word_character(last_character(before)) || is_word_character(first_character(after));
}

}  // namespace

AddedTokenMatcher::AddedTokenMatcher(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::sort(tokens_.begin(), tokens_.end(), [](const auto& a, const auto& b) { return a.content < b.content; });
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

void AddedTokenMatcher::split(std::string_view text, bool match_control,
                              const std::function<void(std::string_view)>& on_text,
                              const std::function<void(Token)>& on_token) const {
  size_t done = 0;  // runs ahead of `end` after swallowed white space, which is still searched, as in the library
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const AddedToken* token = longest_prefix_of(text.substr(start));
    end += token ? token->content.size() : 1;
    if (!token || (token->control && !match_control)) continue;
    if (token->single_word && touches_word(text.substr(0, start), text.substr(end))) continue;
    if (token->strip_left && end <= done) continue;

    std::string_view before = text.substr(done, std::max(start, done) - done);
    if (token->strip_left) before = without_trailing_space(before);
    if (!before.empty()) on_text(before);
    on_token(token->id);
    done = token->strip_right ? std::max(done, end) : end;
    if (token->strip_right) done += leading_space(text.substr(done));
  }
  if (done < text.size()) on_text(text.substr(done));
}

const AddedToken* AddedTokenMatcher::longest_prefix_of(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  // The answer is a prefix of the last token that sorts no later than `text`, so each miss shortens `text`.
  for (auto end = tokens_.end();;) {
    end = std::partition_point(tokens_.begin(), end, [&](const AddedToken& token) { return token.content <= text; });
    if (end == tokens_.begin()) return nullptr;
    const std::string& nearest = (end - 1)->content;
    if (text.starts_with(nearest)) return &*(end - 1);
    text = {text.begin(), std::mismatch(text.begin(), text.end(), nearest.begin(), nearest.end()).first};
  }
}

}  // namespace hotrow

#include "runtime/chat/jinja/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "runtime/tokenizer/utf8.h"

namespace hotrow::jinja {

void Text::append(std::string_view bytes, Origin origin) {
  reservation_.grow(2 * bytes.size());
  bytes_ += bytes;
  origins_.append(bytes.size(), static_cast<char>(origin));
}

void Text::append(const Text& other, size_t offset, size_t size) {
  reservation_.grow(2 * std::min(size, other.size() - offset));
  bytes_.append(other.bytes_, offset, size);
  origins_.append(other.origins_, offset, size);
}

Text Text::part(size_t offset, size_t size) const {
  Text result;
  result.append(*this, offset, size);
  return result;
}

bool is_space(char32_t code) {
  constexpr std::u32string_view others = U"\x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ') || (code >= 0x2000 && code <= 0x200A) ||
         (code >= 0x80 && others.find(code) != others.npos);
}

size_t count_characters(std::string_view text) {
  spend_on_bytes(8 * text.size());
  return hotrow::count_characters(text);
}

size_t find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return text.npos;
  if (part.empty()) return from;
  const auto* found = static_cast<const char*>(memmem(&text[from], text.size() - from, part.data(), part.size()));
  const size_t offset = found != nullptr ? found - text.data() : text.npos;
  spend_on_bytes(4 * (std::min(offset, text.size()) - from + part.size()));
  return offset;
}

std::string_view strip(std::string_view text, Ends ends, std::optional<std::string_view> characters) {
  const auto goes = [&](Character character, size_t offset) {
    spend(1);
    if (character.size == 0) return false;
    return characters ? find(*characters, text.substr(offset, character.size)) != text.npos : is_space(character.code);
  };
  for (Character next; ends != Ends::right && goes(next = first_character(text), 0);) text.remove_prefix(next.size);
  while (ends != Ends::left) {
    const Character last = last_character(text);
    if (!goes(last, text.size() - last.size)) break;
    text.remove_suffix(last.size);
  }
  return text;
}

Text change_case(const Text& text, Case wanted) {
  Text result;
  bool starts_word = true;
  size_t offset = 0;
  for (Character next; (next = first_character(text.bytes().substr(offset))).size > 0; offset += next.size) {
    const auto code = static_cast<utf8proc_int32_t>(next.code);
    const bool raised = wanted == Case::upper || (wanted != Case::lower && starts_word);
    std::string changed = raised && next.code == U'ß' ? (wanted == Case::upper ? "SS" : "Ss") : "";
    if (changed.empty()) append_character(changed, raised ? utf8proc_toupper(code) : utf8proc_tolower(code));
    result.append(changed, text.origin(offset));
    if (wanted == Case::title) {
      starts_word = utf8proc_toupper(code) == utf8proc_tolower(code);
    } else {
      const bool parts_words = is_space(next.code) || std::u32string_view(U"-({[<").find(next.code) != SIZE_MAX;
      starts_word = wanted == Case::jinja_title && parts_words;
    }
  }
  return result;
}

Text replace(const Text& text, std::string_view old, const Text& with, size_t most) {
  Text result;
  size_t done = 0;
  for (size_t from = 0, found = 0; most > 0 && (found = find(text.bytes(), old, from)) != old.npos; --most) {
    result.append(text, done, found - done);
    result.append(with);
    done = found + old.size();
    from = old.empty() ? done + std::max<size_t>(1, first_character(text.bytes().substr(done)).size) : done;
  }
  result.append(text, done);
  return result;
}

}  // namespace hotrow::jinja

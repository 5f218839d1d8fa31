#include "runtime/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/tokenizer/unicode_gaps.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string describe(int status) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(status, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

// A copy with the same byte offsets, which PCRE2 classifies as the tokenizers library classifies `text`.
std::string with_stand_ins(std::string_view text) {
  std::string copy;
  copy.reserve(text.size());
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    append_character(copy, regex_stand_in(code));
    text.remove_prefix(size);
  }
  return copy;
}

// Enough to backtrack over the whole text several times, but not for a pattern that explodes.
uint32_t step_limit(size_t text_bytes) { return std::min<size_t>(10'000'000 + 16 * text_bytes, UINT32_MAX); }

void segment_on_literal(std::string_view text, std::string_view literal, const Pattern::Visit& visit) {
  for (size_t found = 0; (found = text.find(literal)) != text.npos; text.remove_prefix(found + literal.size())) {
    if (found > 0) visit(text.substr(0, found), false);
    visit(text.substr(found, literal.size()), true);
  }
  if (!text.empty()) visit(text, false);
}

}  // namespace

struct Pattern::Compiled {
  Owned<pcre2_code> code;  // null for a fixed string
  std::string source;
};

Pattern Pattern::literal(std::string_view text) {
  if (text.empty()) return regex("");  // which matches between characters
  return Pattern(Compiled{{nullptr, pcre2_code_free}, std::string(text)});
}

Pattern::Pattern(Compiled compiled) : compiled_(std::make_shared<Compiled>(std::move(compiled))) {}

Pattern Pattern::regex(std::string_view source) {
  // Tokenizers' patterns are written for Oniguruma, where ^ and $ match at every line. \C could split a character.
  const uint32_t flags = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int status = 0;
  PCRE2_SIZE offset = 0;
  Owned<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), flags, &status, &offset, nullptr),
      pcre2_code_free);
  if (!code) {
    throw Error(fmt::format("pattern \"{:.200}\" is invalid at byte {}: {}", source, offset, describe(status)),
                "use a tokenizer whose patterns PCRE2 accepts");
  }
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where the system forbids it, PCRE2 interprets
  return Pattern(Compiled{std::move(code), std::string(source)});
}

void Pattern::segment(std::string_view text, const Visit& visit) const {
  if (text.empty()) return;
  if (!compiled_->code) return segment_on_literal(text, compiled_->source, visit);
  const std::string copy = with_stand_ins(text);
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(copy.data());
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> context(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !context) throw std::bad_alloc();
  pcre2_set_match_limit(context.get(), step_limit(text.size()));

  size_t done = 0;
  // Checking the encoding at every match would take quadratic time.
  for (uint32_t flags = PCRE2_NO_UTF_CHECK;; flags |= PCRE2_NOTEMPTY_ATSTART) {
    const int status =
        pcre2_match(compiled_->code.get(), subject, text.size(), done, flags, match.get(), context.get());
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) {
      throw Error(fmt::format("the tokenizer's pattern \"{:.200}\" failed: {}", compiled_->source, describe(status)),
                  "break up very long runs of similar characters in the text");
    }
    const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
    if (range[0] > done) visit(text.substr(done, range[0] - done), false);
    visit(text.substr(range[0], range[1] - range[0]), true);
    done = range[1];
  }
  if (done < text.size()) visit(text.substr(done), false);
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  segment(text, [&](std::string_view part, bool matched) { result += matched ? replacement : part; });
  return result;
}

}  // namespace hotrow

#include "runtime/tokenizer/normalizer.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/tokenizer/unicode_gaps.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_map would do this too, but in quadratic time on a long run of marks.
void order_marks(Codes& codes) {
  for (auto start = codes.begin(); start != codes.end();) {
    start = std::find_if(start, codes.end(), combining_class);
    const auto end = std::find_if_not(start, codes.end(), combining_class);
    std::stable_sort(start, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
    start = end;
  }
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                     (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::string result;
  Codes decomposed;
  const auto flush = [&] {
    order_marks(decomposed);
    decomposed.resize(utf8proc_normalize_utf32(decomposed.data(), std::ssize(decomposed), options));
    for (const auto code : decomposed) append_character(result, code);
    decomposed.clear();
  };
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    text.remove_prefix(size);
    if (is_exempt_from_normalization(code)) {
      flush();
      append_character(result, code);
    } else {
      utf8proc_int32_t parts[18];  // U+FDFA has the longest decomposition
      const auto count = utf8proc_decompose_char(code, parts, std::ssize(parts), options, nullptr);
      decomposed.insert(decomposed.end(), parts, parts + count);
    }
  }
  flush();
  return result;
}

}  // namespace

void require_bounded_growth(std::string_view before, std::string_view after) {
  constexpr size_t max_factor = 16, slack_bytes = 64;
  if (after.size() <= max_factor * before.size() + slack_bytes) return;
  throw Error(fmt::format("the tokenizer's steps make a text over {} times as long", max_factor),
              "restore the tokenizer from the model's publisher");
}

Normalizer unicode_normalizer(NormalForm form) {
  return [form](std::string_view text) { return to_normal_form(text, form); };
}

Normalizer prepend_normalizer(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text) {
    return text.empty() ? std::string() : prefix + std::string(text);
  };
}

Normalizer replace_normalizer(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text) {
    return pattern.replace(text, replacement);
  };
}

}  // namespace hotrow

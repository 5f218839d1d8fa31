#include "runtime/generation/stop_strings.h"

#include <algorithm>

namespace hotrow {
namespace {

// A control token is written in bytes that UTF-8 never has, so that no text can match it: a start, and then its id in
// a fixed number of octal digits.
constexpr uint8_t id_start = 0xF7, first_id_digit = 0xF8;

std::string control_bytes(Token token) {
  std::string bytes(1, static_cast<char>(id_start));
  for (int shift = 0; shift < 32; shift += 3) bytes += static_cast<char>(first_id_digit + (token >> shift & 7));
  return bytes;
}

// `text`, with control_bytes() for each control token that it spells.
std::string with_control_bytes(const Tokenizer& tokenizer, std::string text) {
  for (const Token token : tokenizer.encode(text, {.add_special = false})) {
    if (!tokenizer.is_control(token)) continue;
    const std::string_view spelling = tokenizer.piece(token);
    const size_t start = text.find(spelling);
    if (start != text.npos) text.replace(start, spelling.size(), control_bytes(token));
  }
  return text;
}

}  // namespace

StopStrings::StopStrings(const Tokenizer& tokenizer, const std::vector<std::string>& stops) {
  for (size_t i = 0; i < stops.size(); ++i) {
    if (stops[i].empty()) continue;
    needles_.push_back({stops[i], i});
    std::string with_controls = with_control_bytes(tokenizer, stops[i]);
    if (with_controls == stops[i]) continue;
    needles_.push_back({std::move(with_controls), i});
    spells_controls_ = true;
  }
}

std::string StopStrings::push(std::string_view text) {
  if (match_) return {};
  held_ += text;
  pushed_ += text.size();
  size_t certain = held_.size();
  for (const Needle& needle : needles_) {
    const size_t found = held_.find(needle.bytes);
    if (found >= certain) continue;
    certain = found;
    match_ = needle.stop;
  }
  if (match_) return release(certain);
  const auto may_match_at = [&](size_t start) {
    const std::string_view rest = std::string_view(held_).substr(start);
    return std::ranges::any_of(needles_, [&](const Needle& needle) { return needle.bytes.starts_with(rest); });
  };
  certain = 0;
  while (certain < held_.size() && !may_match_at(certain)) ++certain;
  return release(certain);
}

std::string StopStrings::push_control(Token token) { return spells_controls_ ? push(control_bytes(token)) : ""; }

std::string StopStrings::finish() { return match_ ? "" : release(held_.size()); }

std::optional<size_t> StopStrings::find(Token control) const {
  const auto found = std::ranges::find(needles_, control_bytes(control), &Needle::bytes);
  return found != needles_.end() ? std::optional(found->stop) : std::nullopt;
}

std::string StopStrings::release(size_t size) {
  std::string text = held_.substr(0, size);
  held_.erase(0, size);
  released_ += size;
  std::erase_if(text, [](char byte) { return static_cast<uint8_t>(byte) >= id_start; });
  return text;
}

}  // namespace hotrow

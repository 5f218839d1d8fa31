#include "runtime/tokenizer/piece_decoder.h"

#include <charconv>

#include "runtime/tokenizer/byte_alphabet.h"
#include "runtime/tokenizer/normalizer.h"

namespace hotrow {
namespace {

std::optional<std::string> from_byte_token(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) return std::nullopt;
  return std::string(1, static_cast<char>(byte));
}

}  // namespace

std::string PieceDecoder::decode(std::string_view spelling, bool is_added) const {
  std::string piece(spelling);
  for (const auto& [pattern, replacement] : replacements) {
    piece = pattern.replace(piece, replacement);
    require_bounded_growth(spelling, piece);
  }
  if (byte_alphabet && !(is_added && plain_added_tokens)) piece = from_byte_alphabet(piece).value_or(piece);
  if (byte_fallback) piece = from_byte_token(piece).value_or(piece);
  if (space_separated) piece.insert(piece.begin(), ' ');
  return piece;
}

}  // namespace hotrow

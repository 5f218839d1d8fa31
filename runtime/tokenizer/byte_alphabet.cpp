#include "runtime/tokenizer/byte_alphabet.h"

#include <array>
#include <cstdint>

#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

// Printable Latin-1 stands for itself. The other 68 bytes take the code points from 256 up, in order.
constexpr auto letters = [] {
  std::array<char32_t, 256> table{};
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[byte] = printable ? byte : spare++;
  }
  return table;
}();

constexpr auto byte_of_letter = [] {
  std::array<int16_t, 256 + 68> table{};
  table.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) table[letters[byte]] = byte;
  return table;
}();

}  // namespace

std::string to_byte_alphabet(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_character(spelling, letters[static_cast<uint8_t>(byte)]);
  return spelling;
}

std::optional<std::string> from_byte_alphabet(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto [code, size] = first_character(spelling);
    if (code >= byte_of_letter.size() || byte_of_letter[code] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of_letter[code]);
    spelling.remove_prefix(size);
  }
  return bytes;
}

}  // namespace hotrow

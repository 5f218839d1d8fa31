#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace hotrow {

// Byte-level vocabularies spell each byte as one printable character: a space is "Ġ", a line feed "Ċ".
std::string to_byte_alphabet(std::string_view bytes);
// Nothing if `spelling` has a character outside the alphabet.
std::optional<std::string> from_byte_alphabet(std::string_view spelling);

}  // namespace hotrow

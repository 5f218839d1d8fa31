#pragma once

#include <string>
#include <string_view>

namespace hotrow {

struct Character {
  char32_t code = 0;
  size_t size = 0;  // in bytes; 0 if there is no valid character
};

Character first_character(std::string_view text);
// `text` must be valid UTF-8.
Character last_character(std::string_view text);
void append_character(std::string& text, char32_t code);
// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_length(std::string_view text);

size_t count_characters(std::string_view text);

constexpr bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace hotrow

#pragma once

#include <cctype>
#include <string>
#include <string_view>

#include "runtime/base/units.h"

namespace hotrow {

// A desktop card, by its published memory size and peak bandwidth.
struct Card {
  std::string_view name;
  uint64_t vram;
  double gb_per_second;

  // The driver's context takes about half of this, and hotrow's default margin the rest.
  static constexpr uint64_t reserve = GiB;
  uint64_t budget() const { return vram - reserve; }
};

constexpr Card cards[] = {
    {"RTX 3050", 8 * GiB, 224},     {"RTX 3060", 12 * GiB, 360},    {"RTX 3070", 8 * GiB, 448},
    {"RTX 3080", 10 * GiB, 760},    {"RTX 3090", 24 * GiB, 936},    {"RTX 4060", 8 * GiB, 272},
    {"RTX 4060 Ti", 16 * GiB, 288}, {"RTX 4070", 12 * GiB, 504},    {"RTX 4080", 16 * GiB, 717},
    {"RTX 4090", 24 * GiB, 1008},   {"RTX 5060 Ti", 16 * GiB, 448}, {"RTX 5070", 12 * GiB, 672},
    {"RTX 5070 Ti", 16 * GiB, 896}, {"RTX 5080", 16 * GiB, 960},    {"RTX 5090", 32 * GiB, 1792},
};

// "rtx4060ti", from that or from "NVIDIA GeForce RTX 4060 Ti".
inline std::string card_key(std::string_view name) {
  std::string key;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) key += static_cast<char>(std::tolower(letter));
  }
  for (const std::string_view prefix : {"nvidia", "geforce"}) {
    if (key.starts_with(prefix)) key.erase(0, prefix.size());
  }
  return key;
}

// Null if it is not in the table.
inline const Card* find_card(std::string_view name) {
  const std::string key = card_key(name);
  for (const Card& card : cards) {
    if (card_key(card.name) == key || card_key(card.name) == "rtx" + key) return &card;
  }
  return nullptr;
}

}  // namespace hotrow

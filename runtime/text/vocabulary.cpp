#include "runtime/text/vocabulary.h"

#include <bit>

namespace hotrow {
namespace {

constexpr uint32_t vacant = UINT32_MAX;

}  // namespace

Vocabulary::Vocabulary(StringList spellings, std::vector<Token> ids)
    : spellings_(std::move(spellings)), ids_(std::move(ids)), slots_(std::bit_ceil(2 * ids_.size() + 1), vacant) {
  for (uint32_t entry = 0; entry < ids_.size(); ++entry) slots_[slot_of(spellings_[entry])] = entry;
}

std::optional<Token> Vocabulary::find(std::string_view spelling) const {
  const uint32_t entry = slots_[slot_of(spelling)];
  if (entry == vacant) return std::nullopt;
  return ids_[entry];
}

size_t Vocabulary::slot_of(std::string_view spelling) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>{}(spelling)&mask;
  while (slots_[slot] != vacant && spellings_[slots_[slot]] != spelling) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace hotrow

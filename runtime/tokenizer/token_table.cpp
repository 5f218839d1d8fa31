#include "runtime/tokenizer/token_table.h"

#include <bit>

namespace hotrow {
namespace {

constexpr uint32_t vacant = UINT32_MAX;

}  // namespace

TokenTable::TokenTable(StringList spellings, std::vector<Token> ids)
    : spellings_(std::move(spellings)), ids_(std::move(ids)), buckets_(std::bit_ceil(2 * ids_.size() + 1), vacant) {
  for (uint32_t entry = 0; entry < ids_.size(); ++entry) buckets_[bucket_of(spellings_[entry])] = entry;
}

std::optional<Token> TokenTable::find(std::string_view spelling) const {
  const uint32_t entry = buckets_[bucket_of(spelling)];
  if (entry == vacant) return std::nullopt;
  return ids_[entry];
}

size_t TokenTable::bucket_of(std::string_view spelling) const {
  const size_t mask = buckets_.size() - 1;
  size_t bucket = std::hash<std::string_view>{}(spelling)&mask;
  while (buckets_[bucket] != vacant && spellings_[buckets_[bucket]] != spelling) bucket = (bucket + 1) & mask;
  return bucket;
}

}  // namespace hotrow

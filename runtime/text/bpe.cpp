#include "runtime/text/bpe.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "runtime/text/utf8.h"

namespace hotrow {
namespace {

constexpr Token absorbed = -1;  // a symbol that was merged into its left neighbour

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, std::vector<Merge> merges, const BpeOptions& options)
    : vocabulary_(std::move(vocabulary)), options_(options), merges_(std::move(merges)) {
  // A pair listed twice takes its later rank, as in the tokenizers library.
  std::sort(merges_.begin(), merges_.end(), [](const Merge& a, const Merge& b) {
    return std::tie(a.left, a.right, b.rank) < std::tie(b.left, b.right, a.rank);
  });
  first_merge_.resize(merges_.empty() ? 0 : merges_.back().left + 2);
  for (const Merge& merge : merges_) ++first_merge_[merge.left + 1];
  std::partial_sum(first_merge_.begin(), first_merge_.end(), first_merge_.begin());
  if (options.byte_fallback) {
    for (int byte = 0; byte < 256; ++byte) byte_tokens_[byte] = vocabulary_.find(fmt::format("<0x{:02X}>", byte));
  }
}

void Bpe::encode(std::string_view word, Workspace& work, std::vector<Token>& tokens) const {
  if (const auto whole = options_.ignore_merges ? vocabulary_.find(word) : std::nullopt) {
    tokens.push_back(*whole);
    return;
  }
  split_into_symbols(word, work.symbols);
  merge_symbols(work);
  for (const auto& symbol : work.symbols) {
    if (symbol.token != absorbed) tokens.push_back(symbol.token);
  }
}

void Bpe::split_into_symbols(std::string_view word, std::vector<Workspace::Symbol>& symbols) const {
  symbols.clear();
  const auto add = [&](Token token) {
    const auto position = static_cast<int32_t>(symbols.size());
    symbols.push_back({token, position - 1, position + 1});
  };
  const auto byte_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
  bool unknown_pending = false;
  const auto flush_unknown = [&] {
    if (std::exchange(unknown_pending, false)) add(*options_.unknown);
  };
  while (!word.empty()) {
    const std::string_view character = word.substr(0, first_character(word).size);
    word.remove_prefix(character.size());
    if (const auto token = vocabulary_.find(character)) {
      flush_unknown();
      add(*token);
    } else if (std::all_of(character.begin(), character.end(), byte_token)) {
      // These overtake a pending unknown token, as in the tokenizers library.
      for (const char byte : character) add(*byte_token(byte));
    } else if (options_.unknown) {
      if (!options_.fuse_unknown) flush_unknown();
      unknown_pending = true;
    }
  }
  flush_unknown();
  if (!symbols.empty()) symbols.back().next = -1;
}

void Bpe::merge_symbols(Workspace& work) const {
  auto& symbols = work.symbols;
  auto& heap = work.heap;
  const auto later = [](const Workspace::Candidate& a, const Workspace::Candidate& b) {
    return std::tie(a.rank, a.position) > std::tie(b.rank, b.position);
  };
  const auto merge_at = [&](int32_t position) -> const Merge* {
    if (position < 0 || symbols[position].token == absorbed || symbols[position].next < 0) return nullptr;
    return find_merge(symbols[position].token, symbols[symbols[position].next].token);
  };
  const auto propose = [&](int32_t position) {
    if (const Merge* merge = merge_at(position)) {
      heap.push_back({merge->rank, position, merge->joined});
      std::push_heap(heap.begin(), heap.end(), later);
    }
  };

  for (int32_t position = 0; position < std::ssize(symbols); ++position) propose(position);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), later);
    const Workspace::Candidate best = heap.back();
    heap.pop_back();
    const Merge* merge = merge_at(best.position);
    if (merge == nullptr || merge->joined != best.joined) continue;  // an earlier merge took one of the pair
    auto& left = symbols[best.position];
    auto& right = symbols[left.next];
    left.token = best.joined;
    left.next = right.next;
    right.token = absorbed;
    if (left.next >= 0) symbols[left.next].previous = best.position;
    propose(left.previous);
    propose(best.position);
  }
}

const Bpe::Merge* Bpe::find_merge(Token left, Token right) const {
  if (left + 1 >= std::ssize(first_merge_)) return nullptr;
  const Merge* end = merges_.data() + first_merge_[left + 1];
  const Merge* found = std::partition_point(merges_.data() + first_merge_[left], end,
                                            [&](const Merge& merge) { return merge.right < right; });
  return found != end && found->right == right ? found : nullptr;
}

}  // namespace hotrow

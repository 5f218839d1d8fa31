#include "runtime/tokenizer/bpe.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr Token absorbed = -1;  // a symbol that was merged into its left neighbour
constexpr Token unjoined = -2;  // a character that has not been looked up

using Candidate = Bpe::Workspace::Candidate;

// `join(left, right)` gives the Candidate for the adjacent symbols at those positions, if they may join.
template <class Join>
void merge_symbols(Bpe::Workspace& work, const Join& join) {
  auto& symbols = work.symbols;
  auto& heap = work.heap;
  const auto later = [](const Candidate& a, const Candidate& b) {
    return std::tie(a.rank, a.position) > std::tie(b.rank, b.position);
  };
  const auto candidate_at = [&](int32_t position) -> std::optional<Candidate> {
    if (position < 0 || symbols[position].token == absorbed || symbols[position].next < 0) return std::nullopt;
    return join(position, symbols[position].next);
  };
  const auto propose = [&](int32_t position) {
    if (const auto candidate = candidate_at(position)) {
      heap.push_back(*candidate);
      std::push_heap(heap.begin(), heap.end(), later);
    }
  };

  for (int32_t position = 0; position < std::ssize(symbols); ++position) propose(position);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), later);
    const Candidate best = heap.back();
    heap.pop_back();
    const auto current = candidate_at(best.position);
    if (!current || current->joined != best.joined) continue;  // an earlier merge took one of the pair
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

}  // namespace

Bpe::Bpe(TokenTable vocabulary, std::vector<Merge> merges, const BpeOptions& options)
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

Bpe Bpe::by_score(TokenTable vocabulary, std::vector<float> scores, const BpeOptions& options) {
  Bpe model(std::move(vocabulary), {}, options);
  model.scores_ = std::move(scores);
  return model;
}

void Bpe::encode(std::string_view word, Workspace& work, std::vector<Token>& tokens) const {
  if (!scores_.empty()) return encode_by_score(word, work, tokens);
  if (const auto whole = options_.ignore_merges ? vocabulary_.find(word) : std::nullopt) {
    tokens.push_back(*whole);
    return;
  }
  split_into_symbols(word, work.symbols);
  merge_symbols(work, [&](int32_t left, int32_t right) -> std::optional<Candidate> {
    const Merge* merge = find_merge(work.symbols[left].token, work.symbols[right].token);
    return merge ? std::optional(Candidate{static_cast<double>(merge->rank), left, merge->joined}) : std::nullopt;
  });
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
    } else if (has_byte_tokens(character)) {
      // These overtake a pending unknown token, as in the tokenizers library.
      for (const uint8_t byte : character) add(*byte_tokens_[byte]);
    } else if (options_.unknown) {
      if (!options_.fuse_unknown) flush_unknown();
      unknown_pending = true;
    }
  }
  flush_unknown();
  if (!symbols.empty()) symbols.back().next = -1;
}

// Unlike a listed merge, a pair may spell a token although one of its characters has none, so bytes come last.
void Bpe::encode_by_score(std::string_view word, Workspace& work, std::vector<Token>& tokens) const {
  auto& symbols = work.symbols;
  symbols.clear();
  work.offsets.clear();
  for (size_t offset = 0; offset < word.size(); offset += first_character(word.substr(offset)).size) {
    const auto position = static_cast<int32_t>(symbols.size());
    symbols.push_back({unjoined, position - 1, position + 1});
    work.offsets.push_back(static_cast<uint32_t>(offset));
  }
  if (!symbols.empty()) symbols.back().next = -1;
  const auto spelling = [&](int32_t first, int32_t last) {
    const int32_t end = symbols[last].next;
    return word.substr(work.offsets[first], end < 0 ? word.npos : work.offsets[end] - work.offsets[first]);
  };
  merge_symbols(work, [&](int32_t left, int32_t right) -> std::optional<Candidate> {
    const auto joined = vocabulary_.find(spelling(left, right));
    return joined ? std::optional(Candidate{-scores_[*joined], left, *joined}) : std::nullopt;
  });

  bool after_unknown = false;
  for (int32_t position = 0; position < std::ssize(symbols); ++position) {
    if (symbols[position].token == absorbed) continue;
    const std::string_view text = spelling(position, position);
    const bool fuse = std::exchange(after_unknown, false) && options_.fuse_unknown;
    if (const auto token = vocabulary_.find(text)) {
      tokens.push_back(*token);
    } else if (has_byte_tokens(text)) {
      for (const uint8_t byte : text) tokens.push_back(*byte_tokens_[byte]);
    } else if (options_.unknown) {
      if (!fuse) tokens.push_back(*options_.unknown);
      after_unknown = true;
    }
  }
}

bool Bpe::has_byte_tokens(std::string_view character) const {
  return std::all_of(character.begin(), character.end(), [&](uint8_t byte) { return byte_tokens_[byte].has_value(); });
}

const Bpe::Merge* Bpe::find_merge(Token left, Token right) const {
  if (left + 1 >= std::ssize(first_merge_)) return nullptr;
  const Merge* end = merges_.data() + first_merge_[left + 1];
  const Merge* found = std::partition_point(merges_.data() + first_merge_[left], end,
                                            [&](const Merge& merge) { return merge.right < right; });
  return found != end && found->right == right ? found : nullptr;
}

}  // namespace hotrow

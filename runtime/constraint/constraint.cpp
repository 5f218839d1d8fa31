#include "runtime/constraint/constraint.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/constraint/matcher.h"

namespace hotrow {
namespace {

constexpr float never = -std::numeric_limits<float>::infinity();
constexpr size_t max_piece_bytes = 1024;
constexpr size_t max_marked_bytes = max_piece_bytes + 2;  // with a control token's marks
constexpr size_t max_kept_masks = 64;
// Each token adds this to the matcher's allowance, so a schema can be costly in places but not all along.
constexpr size_t work_for_a_token = 150'000;
// The part of the allowance that is kept for finding any token at all.
constexpr size_t reserved_work = Matcher::max_allowance / 2;

// One bit for each token.
class TokenSet {
 public:
  explicit TokenSet(size_t tokens) : words_(divide_up(tokens, bits)) {}

  void add(Token token) { words_[token / bits] |= uint64_t{1} << token % bits; }
  bool empty() const {
    return std::all_of(words_.begin(), words_.end(), [](uint64_t word) { return word == 0; });
  }

  // Returns whether any logit is left.
  bool mask(std::span<float> logits) const {
    bool any = false;
    for (size_t first = 0; first < logits.size(); first += bits) {
      const uint64_t word = first / bits < words_.size() ? words_[first / bits] : 0;
      const size_t end = std::min(first + bits, logits.size());
      any |= word == UINT64_MAX;
      if (word == 0) std::fill(&logits[first], logits.data() + end, never);
      if (word == 0 || word == UINT64_MAX) continue;
      for (size_t i = first; i < end; ++i) {
        const bool allowed = (word >> (i - first) & 1) != 0;
        any |= allowed;
        logits[i] = allowed ? logits[i] : never;
      }
    }
    return any;
  }

 private:
  static constexpr size_t bits = 64;
  std::vector<uint64_t> words_;
};

}  // namespace

bool can_go_on(const std::shared_ptr<const Grammar>& grammar) {
  const Matcher::Position position = Matcher(grammar).start();
  return position != Matcher::dead && position != Matcher::unknown;
}

TokenTrie::TokenTrie(const Tokenizer& tokenizer, std::vector<Token> end_tokens)
    : tokenizer_(&tokenizer), end_tokens_(std::move(end_tokens)) {
  std::erase_if(end_tokens_, [&](Token token) { return !tokenizer.has_token(token); });
  std::vector<std::pair<std::string, Token>> pieces;
  for (Token token = 0; static_cast<size_t>(token) < tokenizer.size(); ++token) {
    if (holds(token)) pieces.emplace_back(marked_piece(tokenizer, token), token);
  }
  std::sort(pieces.begin(), pieces.end());

  std::vector<size_t> path;  // the nodes of the last piece
  const auto close_below = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes_[path.back()].after = static_cast<uint32_t>(nodes_.size());
  };
  for (const auto& [piece, token] : pieces) {
    size_t shared = 0;
    while (shared < path.size() && shared + 1 < piece.size() &&
           nodes_[path[shared]].byte == static_cast<uint8_t>(piece[shared])) {
      ++shared;
    }
    close_below(shared);
    for (size_t depth = shared; depth < piece.size(); ++depth) {
      path.push_back(nodes_.size());
      nodes_.push_back({0, -1, static_cast<uint16_t>(depth), static_cast<uint8_t>(piece[depth])});
    }
    nodes_.back().token = token;
  }
  close_below(0);
}

bool TokenTrie::ends_answer(Token token) const { return std::ranges::find(end_tokens_, token) != end_tokens_.end(); }

bool TokenTrie::holds(Token token) const {
  if (!tokenizer_->has_token(token) || ends_answer(token)) return false;
  const std::string_view piece = tokenizer_->piece(token);
  if (piece.empty() || piece.size() > max_piece_bytes) return false;
  return piece.find(control_start) == piece.npos && piece.find(control_end) == piece.npos;
}

struct Constraint::State {
  State(const TokenTrie& vocabulary, std::shared_ptr<const Grammar> grammar)
      : trie(vocabulary), matcher(std::move(grammar)), position(matcher.start()) {}

  // Of the tokens of up to `max_bytes`. Nothing if the matcher's allowance runs out.
  std::optional<TokenSet> find_allowed(size_t max_bytes) {
    TokenSet allowed(trie.tokenizer_->size());
    std::array<Matcher::Position, max_marked_bytes + 1> path{position};  // [depth]
    for (size_t i = 0; i < trie.nodes_.size();) {
      const TokenTrie::Node& node = trie.nodes_[i];
      const Matcher::Position next = node.depth < max_bytes ? matcher.next(path[node.depth], node.byte) : Matcher::dead;
      if (next == Matcher::unknown) return std::nullopt;
      if (next == Matcher::dead) {
        i = node.after;
        continue;
      }
      path[node.depth + 1] = next;
      if (node.token >= 0) allowed.add(node.token);
      ++i;
    }
    if (matcher.can_end(position)) {
      for (const Token token : trie.end_tokens_) allowed.add(token);
    }
    return allowed;
  }

  size_t spare_work() const { return matcher.allowance() - std::min(matcher.allowance(), reserved_work); }

  // Gives the search only `work` of the allowance.
  template <class Search>
  auto within(size_t work, Search search) {
    const size_t kept = matcher.allowance() - work;
    matcher.set_allowance(work);
    auto found = search();
    matcher.set_allowance(matcher.allowance() + kept);
    return found;
  }

  std::optional<TokenSet> find_allowed(size_t max_bytes, size_t work) {
    return within(work, [&] { return find_allowed(max_bytes); });
  }

  // It may be dead or unknown.
  Matcher::Position position_after(Token token) {
    if (trie.ends_answer(token)) return matcher.can_end(position) ? position : Matcher::dead;
    if (!trie.holds(token)) return Matcher::dead;
    Matcher::Position next = position;
    for (const char byte : marked_piece(*trie.tokenizer_, token)) {
      next = matcher.next(next, byte);
      if (next == Matcher::dead || next == Matcher::unknown) break;
    }
    return next;
  }

  // Returns whether enough are left. In a text of counted length each token meets a new position, where nearly the
  // whole trie would have to be walked.
  bool mask_shortlist(std::span<float> logits, Shortlist shortlist) {
    size_t allowed = 0;
    for (const Token token : shortlist.tokens) {
      const Matcher::Position next = position_after(token);
      if (next == Matcher::unknown) return false;
      if (next == Matcher::dead) logits[token] = never;
      allowed += static_cast<size_t>(next != Matcher::dead);
    }
    return allowed >= shortlist.needed;
  }

  // Tokens up to the length that the allowance covers. Short ones can spell whatever long ones can.
  TokenSet find_short_allowed() {
    constexpr size_t enough_bytes = 16;
    TokenSet allowed(trie.tokenizer_->size());
    for (size_t bytes = 1; bytes <= (allowed.empty() ? 2 * max_marked_bytes : enough_bytes); bytes *= 2) {
      std::optional<TokenSet> longer = find_allowed(bytes, allowed.empty() ? matcher.allowance() : spare_work());
      if (!longer && allowed.empty()) {
        position = matcher.narrow(position);
        masks.clear();
        longer = find_allowed(bytes);
        matcher.widen();
      }
      if (!longer) break;
      allowed = std::move(*longer);
    }
    return allowed;
  }

  // Returns whether any logit is left.
  bool mask(std::span<float> logits, Shortlist shortlist) {
    matcher.set_allowance(std::min(matcher.allowance() + work_for_a_token, Matcher::max_allowance));
    if (matcher.is_crowded()) {
      position = matcher.forget_all_but(position);
      masks.clear();
    }
    if (const auto known = masks.find(position); known != masks.end()) return known->second.mask(logits);
    if (within(spare_work() / 4, [&] { return mask_shortlist(logits, shortlist); })) return true;
    std::optional<TokenSet> allowed = find_allowed(max_marked_bytes, spare_work() / 2);
    if (!allowed) return find_short_allowed().mask(logits);
    if (masks.size() == max_kept_masks) masks.clear();
    return masks.emplace(position, std::move(*allowed)).first->second.mask(logits);
  }

  const TokenTrie& trie;
  Matcher matcher;
  Matcher::Position position;
  std::map<Matcher::Position, TokenSet> masks;  // inside a string, every token leads back to the same position
};

Constraint::Constraint(const TokenTrie& trie, std::shared_ptr<const Grammar> grammar)
    : state_(std::make_unique<State>(trie, std::move(grammar))) {}
Constraint::Constraint(Constraint&&) noexcept = default;
Constraint& Constraint::operator=(Constraint&&) noexcept = default;
Constraint::~Constraint() = default;

void Constraint::mask(std::span<float> logits, Shortlist shortlist) {
  if (state_->mask(logits, shortlist)) return;
  throw UsageError("this model has no token for what the schema needs next",
                   "remove unusual characters from the schema's names and values");
}

void Constraint::accept(Token token) {
  const Matcher::Position position = state_->position_after(token);
  if (position == Matcher::dead || position == Matcher::unknown) {
    throw std::logic_error(fmt::format("token {} was sampled against its mask", token));
  }
  state_->position = position;
}

bool Constraint::complete() const { return state_->matcher.can_end(state_->position); }

}  // namespace hotrow

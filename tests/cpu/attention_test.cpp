#include "cpu/attention.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "tests/cpu/kernel_check.h"

namespace hotrow::test {
namespace {

struct AttentionCase {
  size_t heads = 6, kv_heads = 2, head_size = 64;
  size_t window = 0;
  float scale = 0.2F;
  bool with_slopes_and_sinks = false;
  CacheTypes types = {CacheType::f32, CacheType::f32};
  std::vector<size_t> batches = {1, 70, 1, 200, 3, 1, 40, 16, 1};  // up to 16 decode, and split the positions
  size_t threads = 3;
  IndexerSpec indexer;
};

// One layer without RoPE, over random queries, keys and values.
class AttentionRig {
 public:
  explicit AttentionRig(AttentionCase given) : given_(std::move(given)) {
    ModelConfig& config = model_.config;
    static const Architecture plain;
    config.architecture = &plain;
    config.specs.push_back({.mixer = AttentionSpec{.heads = given_.heads,
                                                   .kv_heads = given_.kv_heads,
                                                   .head_size = given_.head_size,
                                                   .window = given_.window,
                                                   .scale = given_.scale,
                                                   .indexer = given_.indexer}});
    config.layers = 1;
    model_.layers.emplace_back();
    for (const Vector norm : {Vector::index_query_norm, Vector::index_key_norm}) {
      model_.layers[0].vectors[norm].assign(given_.indexer.size, 1);
    }
    if (given_.with_slopes_and_sinks) {
      for (size_t head = 0; head < given_.heads; ++head) config.alibi_slopes.push_back(0.02F * head);
      model_.layers[0].vectors[Vector::null_logits] = random_floats(given_.heads, 2, 3);
    }
    for (const size_t batch : given_.batches) tokens_ += batch;
    qkv_ = random_floats(tokens_ * stride(), 1);
  }

  // An offset in one element of every key, as real models have.
  void add_outlier(float size) {
    for (size_t t = 0; t < tokens_; ++t) {
      for (size_t head = 0; head < given_.kv_heads; ++head) at(t, given_.heads + head)[3] += size;
    }
  }

  Floats attend(const cpu::Kernels& kernels) {
    cpu::Team team(kernels, given_.threads);
    KvCache cache(CacheLayout(model_, {.context = tokens_, .types = given_.types}));
    cpu::CachedAttention attention(team, model_, cache, tokens_);
    const std::vector<Token> tokens(tokens_);
    const size_t width = given_.heads * given_.head_size;
    Floats out(tokens_ * width, NAN);
    Floats qkv = qkv_;  // which attention changes
    size_t position = 0;
    for (const size_t count : given_.batches) {
      const Batch batch{std::span(tokens).first(count), position, count > 16 ? Reading::every_row : Reading::selected};
      cache.begin(batch);
      attention.start_batch(batch);
      attention.attend(0, {&qkv[position * stride()], stride()}, {&out[position * width], width});
      position += count;
    }
    return out;
  }

  Floats by_definition() {
    Floats out;
    for (size_t t = 0; t < tokens_; ++t) {
      const std::vector<size_t> seen = positions_seen(t);
      for (size_t head = 0; head < given_.heads; ++head) {
        const size_t key = given_.heads + head / (given_.heads / given_.kv_heads);
        const bool extras = given_.with_slopes_and_sinks;
        double total = extras ? std::exp(model_.layers[0].vectors[Vector::null_logits][head]) : 0;
        std::vector<double> mix(given_.head_size);
        for (const size_t p : seen) {
          const double score = std::inner_product(at(t, head), at(t, head + 1), at(p, key), 0.0) * given_.scale;
          const double weight = std::exp(score - (extras ? model_.config.alibi_slopes[head] * (t - p) : 0));
          total += weight;
          for (size_t d = 0; d < mix.size(); ++d) mix[d] += weight * at(p, key + given_.kv_heads)[d];
        }
        for (const double value : mix) out.push_back(static_cast<float>(value / total));
      }
    }
    return out;
  }

 private:
  const AttentionSpec& spec() const { return model_.config.specs[0].attention(); }
  size_t stride() const { return spec().first_index_key() + given_.indexer.size; }

  double block_score(size_t token, size_t first) {
    const IndexerSpec& indexer = given_.indexer;
    std::vector<double> key(indexer.size);
    for (size_t p = first; p < first + indexer.block; ++p) {
      for (size_t d = 0; d < key.size(); ++d) key[d] += at(p, 0)[spec().first_index_key() + d];
    }
    double score = 0;
    for (size_t head = 0; head < indexer.heads; ++head) {
      const float* query = at(token, 0) + spec().first_index_query() + head * indexer.size;
      const double lengths = std::sqrt(std::inner_product(query, query + key.size(), query, 0.0) *
                                       std::inner_product(key.begin(), key.end(), key.begin(), 0.0));
      score += std::max(0.0, std::inner_product(key.begin(), key.end(), query, 0.0) / lengths);
    }
    return score;
  }

  std::vector<size_t> positions_seen(size_t token) {
    const IndexerSpec& indexer = given_.indexer;
    std::vector<std::pair<double, size_t>> blocks;  // by their first position, the best first
    size_t first = spec().first_seen(token);
    for (; indexer.heads > 0 && first + indexer.block <= token + 1; first += indexer.block) {
      blocks.emplace_back(-block_score(token, first), first);
    }
    std::ranges::sort(blocks);
    std::vector<size_t> seen;
    for (size_t i = 0; i < std::min(indexer.budget, blocks.size() * indexer.block); ++i) {
      seen.push_back(blocks[i / indexer.block].second + i % indexer.block);
    }
    for (size_t p = first; p <= token; ++p) seen.push_back(p);
    return seen;
  }

  float* at(size_t token, size_t head) { return qkv_.data() + token * stride() + head * given_.head_size; }

  AttentionCase given_;
  Model model_;
  size_t tokens_ = 0;
  Floats qkv_;
};

const cpu::Kernels& best_kernels() { return cpu::choose_kernels("auto"); }

}  // namespace

TEST_CASE("attention follows its definition on every ISA, across pages, windows, splits and an indexer's blocks") {
  const AttentionCase cases[] = {
      {.heads = 1, .kv_heads = 1, .head_size = 256, .scale = 0.1F},
      {.heads = 7, .kv_heads = 1, .head_size = 2, .threads = 16},
      {.heads = 2, .head_size = 80, .window = 130, .threads = 8},
      {.head_size = 20, .window = 21, .with_slopes_and_sinks = true, .threads = 1},
      {.heads = 4, .head_size = 16, .scale = 12},  // which would overflow a plain exp
      {.head_size = 20, .with_slopes_and_sinks = true},
      {.head_size = 20, .threads = 8, .indexer = {.heads = 3, .size = 19, .block = 4, .budget = 272}},
      {.heads = 10, .head_size = 16, .indexer = {.heads = 1, .size = 8, .block = 2, .budget = 6}},
      {.head_size = 16, .indexer = {.heads = 7, .size = 32, .block = 64, .budget = 128}}};
  for (const AttentionCase& given : cases) {
    AttentionRig rig(given);
    const Floats expected = rig.by_definition();
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      INFO(std::string(kernels->name), ", heads of ", given.head_size);
      CHECK(relative_error(rig.attend(*kernels), expected) < 1e-5);
    }
  }
}

TEST_CASE("each cache type costs what its bits allow, and every ISA reads it alike") {
  using enum CacheType;
  const std::pair<CacheTypes, double> costs[] = {
      {{f16, f16}, 1e-3}, {{q8_0, q8_0}, 0.012}, {{q4_0, q4_0}, 0.17}, {{q8_0, q4_0}, 0.1}, {{q4_0, f16}, 0.15}};
  for (const auto& [types, bound] : costs) {
    for (const auto& [heads, head_size] : {std::pair<size_t, size_t>(1, 128), {2, 20}, {3, 80}, {4, 64}}) {
      const std::string label =
          fmt::format("{} {}, heads of {}", name_of(*types.keys), name_of(*types.values), head_size);
      INFO(label);
      AttentionRig rig({.heads = heads,
                        .kv_heads = 1,
                        .head_size = head_size,
                        .scale = 1 / std::sqrt(static_cast<float>(head_size)),
                        .types = types,
                        .batches = {130, 1, 2}});
      CHECK(relative_error(rig.attend(best_kernels()), rig.by_definition()) < bound);
      // The transform's own rounding may tip a code.
      check_against_scalar([&](const cpu::Kernels& kernels) { return rig.attend(kernels); },
                           types.keys == f16 ? 1e-5 : bound / 30);
    }
  }
}

TEST_CASE("an indexer's blocks are gathered from every cache type") {
  using enum CacheType;
  // The keys' type sets that of the indexer's own, whose rounding can tip a choice for a few tokens.
  for (const auto& [type, bound] : {std::pair(f16, 1e-3), {q8_0, 0.015}, {q4_0, 0.2}}) {
    const std::string label(name_of(type));
    INFO(label);
    AttentionRig rig(
        {.scale = 0.125F, .types = {type, type}, .indexer = {.heads = 4, .size = 16, .block = 4, .budget = 72}});
    const Floats actual = rig.attend(best_kernels()), expected = rig.by_definition();
    const size_t width = AttentionCase().heads * AttentionCase().head_size, tokens = actual.size() / width;
    size_t close = 0;
    for (size_t first = 0; first < actual.size(); first += width) {
      if (relative_error(std::span(actual).subspan(first, width), std::span(expected).subspan(first, width)) < bound)
        ++close;
    }
    CHECK(close > tokens * 0.95);
  }
}

TEST_CASE("the Hadamard transform keeps an outlier in the keys from swamping the other elements") {
  AttentionRig rig({.scale = 0.125F, .types = {CacheType::q4_0, CacheType::f16}});
  rig.add_outlier(20);  // without it, a step would be 2.5, and the error 0.5
  CHECK(relative_error(rig.attend(best_kernels()), rig.by_definition()) < 0.3);
}

TEST_CASE("a prefilled token comes out the same in any batch, with any number of threads") {
  for (const CacheType type : {CacheType::f16, CacheType::q8_0}) {
    const auto attend = [&](std::vector<size_t> batches, size_t threads) {
      return AttentionRig({.window = 300, .types = {type, type}, .batches = std::move(batches), .threads = threads})
          .attend(best_kernels());
    };
    CHECK((attend({600}, 1) == attend({17, 250, 300, 33}, 8)));
  }
  const auto attend_indexed = [&](std::vector<size_t> batches, size_t threads) {
    const IndexerSpec indexer{.heads = 3, .size = 16, .block = 4, .budget = 260};
    return AttentionRig({.batches = std::move(batches), .threads = threads, .indexer = indexer}).attend(best_kernels());
  };
  CHECK((attend_indexed({600}, 1) == attend_indexed({17, 250, 300, 33}, 8)));
}

}  // namespace hotrow::test

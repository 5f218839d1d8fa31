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
                                                   .scale = given_.scale}});
    model_.layers.emplace_back();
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
    size_t position = 0;
    for (const size_t count : given_.batches) {
      const Batch batch{std::span(tokens).first(count), position, count > 16 ? Reading::every_row : Reading::selected};
      cache.begin(batch);
      attention.start_batch(batch);
      attention.attend(0, {at(position, 0), stride()}, {&out[position * width], width});
      position += count;
    }
    return out;
  }

  Floats by_definition() {
    Floats out;
    for (size_t t = 0; t < tokens_; ++t) {
      for (size_t head = 0; head < given_.heads; ++head) {
        const size_t key = given_.heads + head / (given_.heads / given_.kv_heads);
        const bool extras = given_.with_slopes_and_sinks;
        double total = extras ? std::exp(model_.layers[0].vectors[Vector::null_logits][head]) : 0;
        std::vector<double> mix(given_.head_size);
        for (size_t p = model_.config.specs[0].attention().first_seen(t); p <= t; ++p) {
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
  size_t stride() const { return (given_.heads + 2 * given_.kv_heads) * given_.head_size; }
  float* at(size_t token, size_t head) { return qkv_.data() + token * stride() + head * given_.head_size; }

  AttentionCase given_;
  Model model_;
  size_t tokens_ = 0;
  Floats qkv_;
};

const cpu::Kernels& best_kernels() { return cpu::choose_kernels("auto"); }

}  // namespace

TEST_CASE("attention follows its definition on every ISA, across pages, windows and splits") {
  const AttentionCase cases[] = {{.heads = 1, .kv_heads = 1, .head_size = 256, .scale = 0.1F},
                                 {.heads = 7, .kv_heads = 1, .head_size = 2, .threads = 16},
                                 {.heads = 2, .head_size = 80, .window = 130, .threads = 8},
                                 {.head_size = 20, .window = 21, .with_slopes_and_sinks = true, .threads = 1},
                                 {.heads = 4, .head_size = 16, .scale = 12},  // which would overflow a plain exp
                                 {.head_size = 20, .with_slopes_and_sinks = true}};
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
}

}  // namespace hotrow::test

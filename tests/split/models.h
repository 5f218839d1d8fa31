#pragma once

#include <algorithm>
#include <deque>

#include "cpu/machine/isa.h"
#include "gpu/prefill/tiled_products.h"
#include "runtime/decoder/decoder.h"
#include "runtime/loading/gguf_model.h"
#include "scheduler/observe/comparison.h"
#include "tests/standin/control.h"
#include "tests/support/helpers.h"
#include "tests/support/stored_model.h"

// Packed once and shared by the tests, since packing takes longer than most of them.
namespace hotrow::test {

const standin::Settings small_card{.sm_count = 4};

class PackedTinyModel {
 public:
  explicit PackedTinyModel(const TinyShape& shape, const PackOptions& options = {.bits = 32}) {
    write_tiny_model(folder_.path() / "source", shape);
    model = pack_tiny_model(folder_.path() / "source", folder_.path() / "packed.hotrow", options);
  }
  Path source() const { return folder_.path() / "source"; }

  Model model;

 private:
  TemporaryFolder folder_;
};

inline const PackedTinyModel& ragged_dense() {
  static const PackedTinyModel packed({.layers = 3, .biases = true});
  return packed;
}

inline const PackedTinyModel& ragged_experts() {
  static const PackedTinyModel packed({.experts = 8, .experts_used = 3, .tied_head = true, .type = WeightType::f16});
  return packed;
}

inline const PackedTinyModel& ragged_shared_experts() {
  static const PackedTinyModel packed({.experts = 6, .experts_used = 3, .shared_experts = 2});
  return packed;
}

// Several strips of outputs, Hadamard blocks longer than a strip, and only some of the fine rows.
inline const PackedTinyModel& wide_dense() {
  static const PackedTinyModel packed(
      {.layers = 1, .width = 256, .neurons = 1536, .heads = 2, .kv_heads = 1, .head_size = 128, .activation = "gelu"},
      {.bits = 6.5});
  return packed;
}

inline cpu::Team& test_team() {
  static cpu::Team team(cpu::choose_kernels("auto"), 2);
  return team;
}

inline const std::deque<Model>& stored_models() {
  static const TemporaryFolder folder;
  static std::deque<Model> models;
  const auto add = [&](const char* name, const TinyShape& shape, const StoredContent& content) {
    write_stored_model(folder.path() / name, shape, content);
    models.push_back(open_gguf_model(folder.path() / name));
  };
  if (!models.empty()) return models;
  const std::vector<WeightType> all = all_weight_types();
  add("every type.gguf", {.layers = 3, .width = 256, .neurons = 256, .heads = 4, .head_size = 64, .biases = true},
      {all});
  add("ragged floats.gguf", {.width = 75, .neurons = 150, .tied_head = true, .window = 5},
      {{WeightType::f16, WeightType::f32, WeightType::bf16}});
  add("experts.gguf", {.width = 96, .neurons = 160, .head_size = 16, .experts = 5, .experts_used = 2, .biases = true},
      {all});
  add("shared experts.gguf",
      {.width = 96, .neurons = 64, .head_size = 16, .experts = 6, .experts_used = 3, .shared_experts = 2}, {all});
  // With FP8 in its turn, these weights have neurons so near the threshold that the two devices pick different ones.
  std::vector<WeightType> without_fp8 = all;
  std::erase(without_fp8, WeightType::f8_e4m3);
  add("neurons.gguf", {.layers = 3, .width = 96, .neurons = 700, .head_size = 16, .biases = true}, {without_fp8, 32});
  return models;
}

// How the next tokens are fed.
struct Feed {
  Reading reading;
  size_t tokens = SIZE_MAX;  // at most
  size_t batch_size = SIZE_MAX;
};

// [tokens, vocabulary]
inline std::vector<float> logits_of(const Model& model, Backend& backend, std::span<const Token> tokens,
                                    const std::vector<Feed>& feeds) {
  const size_t size = model.config.vocabulary;
  std::vector<float> logits(tokens.size() * size);
  Decoder decoder(model.config, backend);
  for (const Feed& feed : feeds) {
    const size_t done = decoder.position(), count = std::min(feed.tokens, tokens.size() - done);
    decoder.feed(tokens.subspan(done, count), feed.reading, std::span(logits).subspan(done * size, count * size),
                 feed.batch_size);
  }
  return logits;
}

// Runs one batch, of a further random token for each entry of `sequences`.
inline void append_logits(Backend& backend, size_t vocabulary, const std::vector<uint32_t>& sequences, Reading reading,
                          std::vector<float>& logits) {
  std::vector<Place> places;
  for (const uint32_t sequence : sequences) {
    const auto earlier = std::ranges::count(places, sequence, &Place::sequence);
    places.push_back({sequence, static_cast<uint32_t>(backend.cache().sequence(sequence).size() + earlier)});
  }
  logits.resize(logits.size() + places.size() * vocabulary);
  backend.run({.tokens = random_tokens(places.size(), vocabulary, logits.size()),
               .reading = reading,
               .logits = std::span(logits).last(places.size() * vocabulary),
               .places = places});
}

// The middle one of the tokens' KLs: rounding may send a token to another expert, or tip a neuron's score.
// A KL over `worst` is returned instead.
inline double median_divergence(const Model& model, std::span<const float> expected, std::span<const float> actual,
                                double worst = 0.2) {
  const size_t size = model.config.vocabulary;
  std::vector<double> each;
  for (size_t at = 0; at < expected.size(); at += size) {
    each.push_back(compare_logits(test_team(), expected.subspan(at, size), actual.subspan(at, size), size).kl);
    if (!(each.back() < worst)) return each.back();
  }
  std::sort(each.begin(), each.end());
  return each[each.size() / 2];
}

// With the smallest tiles, so that even a tiny matrix takes several.
inline gpu::PrefillPath path_through(gpu::Context& context, const Model& model, const gpu::TileKernel& kernel,
                                     const Path& cache, Reporter& reporter) {
  gpu::PrefillPath path{.kernel = kernel, .forced = true, .least_tokens = 4, .least_expert_weights = 0};
  path.tile_weights = gpu::TiledProducts::least_tile_weights(gpu::TiledProducts::limits_for(model, 1));
  if (!kernel.library) return path;
  path.library = std::make_unique<gpu::BlasLibrary>(context, gpu::BlasLibrary::usual_names(context.facts()));
  path.cache.emplace(cache, context.facts(), path.library->version(), reporter);
  path.library_workspace = MiB;
  return path;
}

struct Notes final : Reporter {
  void note(std::string_view line) override { text += line; }
  std::string text;
};

}  // namespace hotrow::test

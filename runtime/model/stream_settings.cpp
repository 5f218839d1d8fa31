#include "runtime/model/stream_settings.h"

#include <algorithm>

namespace hotrow {
namespace {

constexpr size_t max_ngram_heads = 64, max_ngram_layers = 8, max_head_rows = size_t{1} << 30;

bool is_prime(size_t number) {
  for (size_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number >= 2;
}

// Each head of each table has the next prime number of rows.
size_t read_table_rows(const Settings& settings, size_t heads, size_t earlier_tables) {
  if (settings.has("gguf_ngram_rows")) return settings.count("gguf_ngram_rows", max_ngram_heads * max_head_rows);
  size_t rows = 0, prime = settings.count("ngram_vocab_size_base", max_head_rows);
  for (size_t head = 0; head < (earlier_tables + 1) * heads; ++head, ++prime) {
    while (!is_prime(prime)) ++prime;
    if (head >= earlier_tables * heads) rows += prime;
  }
  return round_up(rows, settings.count("make_ngram_vocab_size_divisible_by", max_head_rows));
}

Token read_end_token(const Settings& settings) {
  if (settings.has("gguf_ngram_end_token"))
    return static_cast<Token>(settings.count_or_zero("gguf_ngram_end_token", 1 << 21));
  if (!settings.has("eos_token_id")) settings.refuse("eos_token_id is missing, and n-grams end at it");
  const Json& given = settings.at("eos_token_id");
  const Json first = {{"eos_token_id", given.is_array() ? given.at(0) : given}};
  return static_cast<Token>(settings.about(first).count_or_zero("eos_token_id", 1 << 21));
}

}  // namespace

StreamSpec read_streams(const Settings& settings, const ModelConfig& config) {
  if (!config.architecture->reads("hc_count")) return {};
  const size_t count = settings.count("hc_count", std::min(StreamSpec::max_count, max_width / config.width));
  if (count < 2) settings.refuse("hc_count is 1, so there are no streams to mix");
  return {.count = count, .rank = settings.count("hc_lowrank", max_width)};
}

NgramSpec read_ngrams(const Settings& settings, const ModelConfig& config, size_t layer) {
  if (!config.architecture->reads("ple_layer_ids")) return {};
  const auto layers = settings.value<std::vector<double>>("ple_layer_ids", {});  // counted from 1
  if (layers.size() > max_ngram_layers) {
    settings.refuse(fmt::format("ple_layer_ids lists more than {} layers", max_ngram_layers));
  }
  for (const double id : layers) {
    if (id >= 1 && id <= static_cast<double>(config.layers) && id == std::floor(id)) continue;
    settings.refuse(fmt::format("ple_layer_ids has {}, but the layers are 1 to {}", id, config.layers));
  }
  if (std::ranges::count(layers, static_cast<double>(layer + 1)) == 0) return {};

  NgramSpec spec{.length = settings.count("ngram_size", 8),
                 .heads_per_length = settings.count("heads_per_ngram", max_ngram_heads),
                 .taps = settings.count("ple_conv_kernel_size", ConvolutionSpec::max_taps),
                 .end_token = read_end_token(settings)};
  const size_t features = settings.count("ple_embed_dim", max_width, config.width);
  if (spec.length < 2 || spec.heads() > max_ngram_heads || features % spec.heads() != 0 || spec.taps < 2 ||
      spec.dilated_taps() > ConvolutionSpec::max_taps) {
    settings.refuse(fmt::format("n-grams of up to {} with {} heads each, {} features and {} taps is not a usable shape",
                                spec.length, spec.heads_per_length, features, spec.taps));
  }
  spec.row_size = features / spec.heads();
  const size_t earlier = std::ranges::count_if(config.specs, &LayerSpec::has_ngrams);
  spec.rows = read_table_rows(settings, spec.heads(), earlier);
  return spec;
}

}  // namespace hotrow

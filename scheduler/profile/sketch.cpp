#include "scheduler/profile/sketch.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/loading/gguf_config.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/model_folder.h"
#include "runtime/loading/packed_file.h"
#include "runtime/loading/weight_loader.h"
#include "runtime/model/documents.h"
#include "runtime/model/tensors.h"
#include "runtime/weights/precision_mix.h"
#include "scheduler/packing/side_matrices.h"
#include "scheduler/packing/size_limit.h"
#include "scheduler/profile/measure.h"

namespace hotrow {
namespace {

// Packs of SmolLM2-1.7B with 2.9, 4.0 and 4.9 bits, between the smallest and the largest that there can be.
struct UsualPack {
  PrecisionMix mix;
  std::array<double, 2> frequencies;  // with which a row of each plane is read
};
constexpr UsualPack usual_packs[] = {
    {{{0, 0, 0, 0, 1}, Precision::two, Precision::four}, {0.8, 0}},
    {{{0, 0, 0.05, 0.63, 0.32}, Precision::three, Precision::four}, {0.82, 0.48}},
    {{{0, 0.03, 0.75, 0.22, 0}, Precision::four, Precision::four_and_two}, {0.89, 0.53}},
    {{{0.01, 0.33, 0.65, 0.01, 0}, Precision::four, Precision::four_and_four}, {0.81, 0.18}},
    {{{1, 0, 0, 0, 0}, Precision::four_and_four, Precision::four_and_four}, {0.77, 0.08}}};

// `size` runs from 0 to 1 through those.
UsualPack usual_pack(double size) {
  constexpr size_t steps = std::size(usual_packs) - 1;
  const size_t step = std::min(static_cast<size_t>(size * steps), steps - 1);
  const double part = size * steps - static_cast<double>(step);
  const UsualPack &low = usual_packs[step], &high = usual_packs[step + 1];
  UsualPack pack = part < 0.5 ? low : high;
  const auto between = [&](double from, double to) { return std::lerp(from, to, part); };
  std::ranges::transform(low.mix.shares, high.mix.shares, pack.mix.shares.begin(), between);
  std::ranges::transform(low.frequencies, high.frequencies, pack.frequencies.begin(), between);
  return pack;
}

// The first rows of a plane are read this much more often than its mean, and the last as much less.
constexpr double frequency_slopes[2] = {0.07, 0.5};
constexpr size_t inputs_per_exact_row = 750;
constexpr size_t tokens_per_refined_token = 32;

// Beyond these sizes a kernel's rate no longer changes, so timing need not spend the memory.
constexpr size_t most_timed_neurons = 8192, most_timed_head_weights = 64'000'000;
constexpr size_t most_timed_layer_weights = 2'000'000'000;

// Zeros that cost no memory until they are written, however many.
std::span<std::byte> blank_bytes(Model& model, size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    throw Error(fmt::format("cannot reserve {} of address space to plan {}", format_bytes(size), model.name),
                "check the sizes in its header, and `ulimit -v`");
  }
  model.owned.emplace_back(pages, [size](void* mapped) { munmap(mapped, size); });
  return {static_cast<std::byte*>(pages), size};
}

// Blank pages are all one page, which a kernel would find in the cache.
void give_own_pages(Bytes blank) { std::memset(writable(blank).data(), 0, blank.size()); }

float blank_weight(const RouterRule& router) {
  const std::vector<float> logits(router.experts);
  const std::vector<uint32_t> chosen(router.used);
  return router.weight(logits.data(), chosen.data(), 0, router.total(logits.data(), chosen.data()));
}

// Builds packed models with blank codes. Every activation in them is zero, so a row's scale alone decides its reads.
class BlankPack {
 public:
  BlankPack(const Model& described, double size, bool runnable)
      : model_(described), config_(model_.config), usual_(usual_pack(size)), runnable_(runnable) {}

  Model build() && {
    model_.packing = Packing{.lambda = 1};
    model_.head = vocabulary(usual_.mix.head);
    model_.embedding = config_.tied_head || runnable_ ? model_.head : vocabulary(usual_.mix.embedding);
    if (config_.has_final_norm) model_.final_norm.resize(config_.residual_floats());
    for (const OuterTensor& tensor : tensor_registry().outer) {
      const auto [outputs, inputs] = tensor.shape(config_);
      if (outputs == 0) continue;
      model_.*tensor.matrix =
          tensor.matrix == &Model::per_layer_table ? side_matrix(outputs, inputs) : dense(outputs, inputs);
    }
    for (const LayerSpec& spec : config_.specs) model_.layers.push_back(layer(spec));
    return std::move(model_);
  }

 private:
  DenseMatrix dense(size_t outputs, size_t inputs, WeightType type = WeightType::bf16) {
    return {blank_bytes(model_, bytes_for(type, outputs * inputs)).data(), type, outputs, inputs};
  }

  DenseMatrix side_matrix(size_t outputs, size_t inputs) {
    return dense(outputs, inputs, side_matrix_type({.type = WeightType::bf16, .inputs = inputs}));
  }

  template <class Header>
  auto section(const Header& header) {
    const std::span<std::byte> bytes = blank_bytes(model_, section_size(header));
    if (runnable_) give_own_pages(bytes);
    return lay_out(header, bytes.data());
  }

  PackedVocabulary vocabulary(Precision precision) {
    const PackedVocabulary table = section(PackedVocabulary::Header{
        static_cast<uint32_t>(config_.vocabulary), static_cast<uint32_t>(config_.vocabulary_width), precision});
    std::fill_n(writable(table.column_scale).begin(), table.length(), 1.F);
    for (size_t token = 0; token < config_.vocabulary; ++token) {
      writable(table.row_offset)[token] = token % tokens_per_refined_token == 0 ? 0 : -1e4F;
    }
    return table;
  }

  double frequency(codes::Plane plane, size_t row, const codes::Runs& runs) const {
    if (row >= runs.rows(plane)) return 0;
    const double place = (static_cast<double>(row) + 0.5) / runs.rows(plane);
    return usual_.frequencies[plane] * (1 + frequency_slopes[plane] * (1 - 2 * place));
  }

  PackedMatrix matrix(const ProductSpec& product, const RouterRule& router) {
    const auto inputs = static_cast<uint32_t>(product.inputs);
    const uint32_t exact_rows = inputs / inputs_per_exact_row, rows = inputs - exact_rows;
    const auto uses = static_cast<float>(product.uses_per_token);
    // A blank router gives each expert this weight, which the unit of the thresholds undoes.
    const float weight = blank_weight(router);
    PackedMatrix::Header header{.inputs = inputs,
                                .outputs = static_cast<uint32_t>(product.outputs),
                                .exact_rows = exact_rows,
                                .energy_unit = weight * weight,
                                .use_frequency = uses / static_cast<float>(product.matrices)};
    usual_.mix.apply(header);
    const PackedMatrix packed = section(header);
    const codes::Runs runs = header.runs();
    const Thresholds thresholds = thresholds_for(packed.header, 1);
    for (size_t row = 0; row < rows; ++row) {
      const double coarse = frequency(codes::coarse, row, runs), fine = frequency(codes::fine, row, runs);
      const double draw = std::uniform_real_distribution<>()(random_);
      writable(packed.coarse_frequency)[row] = static_cast<uint8_t>(std::lround(255 * coarse));
      writable(packed.fine_frequency)[row] = static_cast<uint8_t>(std::lround(255 * fine));
      writable(packed.row_input)[row] = static_cast<uint16_t>(row);
      writable(packed.row_mean)[row] = to_bfloat(-1);
      const float passed =
          draw < coarse ? thresholds.of[runs.code_at(draw < fine ? codes::fine : codes::coarse, row)] : 0;
      writable(packed.row_scale)[row] = to_bfloat(2 / weight * passed);
    }
    return packed;
  }

  Layer layer(const LayerSpec& spec) {
    Layer layer{.sink_norm = INFINITY};
    for (const VectorTensor& tensor : tensor_registry().vectors) layer.vectors[tensor.vector].resize(tensor.size(spec));
    std::ranges::fill(layer.vectors[Vector::expert_scale], 1.F);  // or no expert's rows would be read
    for (const SideTensor& tensor : tensor_registry().side) {
      const auto [outputs, inputs] = tensor.shape(spec);
      if (inputs == 0) continue;
      const DenseMatrix matrix = side_matrix(outputs, inputs);
      tensor.in(layer) = matrix;
      if (runnable_) give_own_pages({matrix.data, bytes_in(matrix)});
    }
    if (spec.has_ngrams()) {
      layer.ngram_table = NgramTable::generated(spec.ngrams, side_matrix(spec.ngrams.rows, spec.ngrams.row_size));
    }
    if (spec.has_router()) layer.router = dense(spec.router().experts, spec.width);
    for (const ProductSpec& product : spec.products) {
      const std::array key{product.inputs, product.outputs, product.matrices};
      std::vector<Matrix>& matrices = layer.matrices.emplace_back();
      for (size_t expert = 0; expert < product.matrices; ++expert) {
        if (runnable_ || !shared_.contains(key))
          shared_[key] = matrix(product, product.routed ? spec.router() : RouterRule());
        matrices.emplace_back(shared_[key]);
      }
    }
    return layer;
  }

  Model model_;
  const ModelConfig& config_;
  UsualPack usual_;
  bool runnable_;  // if not, matrices of one shape share their arrays
  std::map<std::array<size_t, 3>, PackedMatrix> shared_;
  std::mt19937 random_{1};
};

void require_timeable(const Model& model) {
  if (model.config.active_layer_weights() / model.config.layers <= most_timed_layer_weights) return;
  throw Error(fmt::format("the layers of {} are too large to time", model.name), "give --cpu-bandwidth");
}

// The least of the model that has the same kernel rates.
Model cut_down(Model described) {
  ModelConfig& config = described.config;
  for (LayerSpec& layer : config.specs) {
    for (FfnSpec& ffn : layer.ffns) {
      ffn.neurons = std::min(ffn.neurons, most_timed_neurons);
      if (!ffn.router) continue;
      ffn.router->experts = ffn.router->used;
      ffn.router->groups = ffn.router->groups_used = 1;
    }
    layer.complete();
  }
  config.layers = layers_to_time(config);
  config.specs.resize(config.layers);
  config.vocabulary = std::min(config.vocabulary, most_timed_head_weights / config.width);
  require_timeable(described);
  return described;
}

// The largest for usual_pack() that is within the options' limit.
double size_for(const Model& described, const PackOptions& options) {
  const auto bytes_at = [&](double size) { return packed_file_size(BlankPack(described, size, false).build()); };
  const uint64_t limit = size_limit(described.config, options).bytes;
  if (options.bits && bytes_at(0) > limit) refuse_bits(*options.bits, described.config.bits_per_parameter(bytes_at(0)));
  double fits = 0;
  for (int halvings = 1; halvings <= 9; ++halvings) {
    if (const double size = fits + std::ldexp(1, -halvings); bytes_at(size) <= limit) fits = size;
  }
  return fits;
}

Sketch sketch_pack(const Model& described, const PackOptions& options) {
  if (options.max_kl) {
    throw UsageError("--plan-only cannot tell what --max-kl would cost: only packing finds that",
                     "give the size with --bits instead");
  }
  const double size = size_for(described, {.bits = options.bits});
  Sketch sketch{BlankPack(described, size, false).build()};
  sketch.assumptions = {
      fmt::format("The model packs to {:.1f} bits for each weight{}, in rows throughout. Its quality is unknown.",
                  described.config.bits_per_parameter(packed_file_size(sketch.model)),
                  options.bits ? "" : ", the size of Q4_K_M"),
      "Its rows are read as often as those of SmolLM2-1.7B are, alike in every layer."};
  sketch.to_time = [=] { return BlankPack(cut_down(described), size, true).build(); };
  return sketch;
}

Sketch sketch_of_whole_file(const Model& model) {
  return {model, {}, [=] { return model; }};
}

// The header gives each tensor's type and shape, and blank memory stands in for the rest of the file.
Sketch sketch_gguf_header(Model model, std::string_view activation) {
  const GgufHeader header(model.files.front()->bytes(), model.path);
  double size = 0;
  for (const GgufHeader::Tensor& tensor : header.tensors()) {
    double most = sizeof(float);
    for (const size_t length : tensor.shape) most *= static_cast<double>(length);
    size = std::max(size, static_cast<double>(tensor.offset) + most);
  }
  if (size == 0 || size > 0x1p44) header.refuse("its header describes no model's weights");
  StoredTensors tensors;
  add_gguf_tensors(header, blank_bytes(model, static_cast<size_t>(size)), tensors);
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("rope_"); });  // zeros are invalid
  TensorStore store(std::move(tensors), model.path, "download the file again");
  model.config = parse_config(gguf_config_json(header, store, activation), model.path.native(), KeyScope::all);
  if (store.has("output")) model.config.tied_head = false;  // blank, it would pass for a copy of the embedding
  take_weights(store, header.is_powerinfer() ? SourceKind::powerinfer : SourceKind::gguf, "", model);
  const auto to_time = [model] {
    require_timeable(model);
    const auto touch = [](const DenseMatrix& weights) { give_own_pages({weights.data, bytes_in(weights)}); };
    Model sample = model;
    sample.layers.resize(layers_to_time(model.config));
    for (size_t index = 0; index < sample.layers.size(); ++index) {  // a blank router picks the first experts
      for (const ProductSpec& product : model.config.specs[index].routed_products()) {
        std::vector<Matrix>& experts = sample.matrices(product);
        experts.resize(std::min(experts.size(), product.uses_per_token));
      }
    }
    sample.embedding = sample.head;
    for (const SourceMatrix::Part& part : sample.source_matrices()) touch(part.weights);
    return model;
  };
  return {model, {"The file holds only a header, which is taken at its word."}, to_time};
}

Sketch sketch_gguf(const Path& path, const ModelRequest& request) {
  Model documents = open_gguf_documents(path);
  const GgufHeader header(documents.files.front()->bytes(), documents.path);
  const bool whole = header.number("split.count").value_or(1) > 1 ||
                     std::all_of(header.tensors().begin(), header.tensors().end(),
                                 [&](const auto& tensor) { return tensor.offset < documents.file_bytes(); });
  Sketch sketch = whole ? sketch_of_whole_file(open_gguf_model(path, request.activation))
                        : sketch_gguf_header(std::move(documents), request.activation);
  if (!request.pack.bits && !request.pack.max_kl) return sketch;
  return sketch_pack({.name = sketch.model.name, .path = path, .config = sketch.model.config}, request.pack);
}

Sketch sketch_file_or_folder(const Path& path, const ModelRequest& request) {
  if (is_directory(path)) {
    Model described = open_folder_documents(path);
    described.config = read_config(described);
    return sketch_pack(described, request.pack);
  }
  if (path.extension() == ".json") {
    const Path named =
        path.filename() == "config.json" ? absolute(path).lexically_normal().parent_path().filename() : path.stem();
    return sketch_pack({.name = named, .path = path, .config = parse_config(read_file(path, 16 * MiB), path.native())},
                       request.pack);
  }
  if (is_gguf(MappedFile(path).bytes())) return sketch_gguf(path, request);
  const Container container(path);
  if (request.pack.bits || request.pack.max_kl) {
    throw UsageError(fmt::format("{} is already packed", path.string()), "leave out --bits and --max-kl");
  }
  Sketch sketch = sketch_of_whole_file(open_packed_model(container));
  sketch.assumptions = {"Rows and experts are read as often as they were on built-in text, when the model was packed."};
  return sketch;
}

}  // namespace

Sketch sketch_model(const ModelRequest& request, Reporter& reporter) {
  const Path given = request.model;
  if (given.extension() == ".json" && !exists(given)) throw_file_error("open", given, ENOENT);
  Sketch sketch = sketch_file_or_folder(locate_without_weights(request, reporter), request);
  const Model& model = sketch.model;
  if (model.config.has_router() && (!model.packing || model.packing->source_fingerprint == 0)) {
    sketch.assumptions.emplace_back("All experts are used equally often.");
  }
  if (model.largest_rank() > 0 && !model.packing) {
    sketch.assumptions.push_back(
        fmt::format("Each neuron is picked for {:.0f}% of the tokens, so none is hot.", 100 * usual_neuron_share));
  }
  return sketch;
}

}  // namespace hotrow

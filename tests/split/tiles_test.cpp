// Every GEMM of tiles against a reference in double. On a real driver, the cases of its own generation run.
#include <doctest/doctest.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "gpu/model/weights.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"
#include "tests/split/models.h"
#include "tests/standin/fixture.h"

namespace hotrow::test {
namespace {

using namespace gpu;

// y = weights x + offsets
struct Affine {
  std::vector<std::vector<double>> weights;  // [outputs, inputs]
  std::vector<double> offsets;

  std::vector<double> operator()(std::span<const double> x) const {
    std::vector<double> y = offsets;
    for (size_t n = 0; n < y.size(); ++n) y[n] += std::inner_product(x.begin(), x.end(), weights[n].begin(), 0.0);
    return y;
  }
};

Affine affine_of(const SourceMatrix& matrix) {
  Affine map;
  for (const SourceMatrix::Part& part : matrix.parts) {
    std::vector<float> row(part.weights.inputs);
    for (size_t n = 0; n < part.weights.outputs; ++n) {
      read_weights(part.weights, n, 0, row.size(), row.data());
      map.weights.emplace_back(row.begin(), row.end());
      map.offsets.push_back(part.bias.empty() ? 0 : part.bias[n]);
    }
  }
  return map;
}

// The formula of runtime/weights/packed.h, with the rotation as a matrix.
Affine affine_of(const PackedMatrix& matrix) {
  const size_t length = matrix.length(), outputs = matrix.header.outputs, block = matrix.rotation.block;
  Affine map{std::vector(outputs, std::vector<double>(matrix.header.inputs)),
             {matrix.output_offset.begin(), matrix.output_offset.begin() + static_cast<ptrdiff_t>(outputs)}};
  std::vector<double> levels(length);
  for (size_t row = 0; row < matrix.rows(); ++row) {
    for (size_t j = 0; j < length; ++j) {
      const auto level = [&](codes::Plane plane) {
        const CodeRows rows = matrix.rows_from(plane, row);
        return static_cast<double>(level_at(rows.code, rows.codes, place_of(RowLayout::tiled, length, j)));
      };
      levels[j] = level(codes::coarse) + (row < matrix.header.fine_rows ? codes::fine_scale * level(codes::fine) : 0);
    }
    for (size_t n = 0; n < outputs; ++n) {
      double rotated = 0;
      for (size_t j = 0; j < length; ++j) {
        rotated += levels[j] * matrix.rotation.mixer[n / block * matrix.rotation.blocks + j / block] *
                   (std::popcount(n & j & (block - 1)) % 2 != 0 ? -1 : 1);
      }
      const double weight = rotated * to_float(matrix.output_scale[n]) * to_float(matrix.row_scale[row]);
      map.weights[n][matrix.row_input[row]] = weight;
      map.offsets[n] -= weight * to_float(matrix.row_mean[row]);
    }
  }
  for (size_t row = 0; row < matrix.header.exact_rows; ++row) {
    for (size_t n = 0; n < outputs; ++n)
      map.weights[n][matrix.exact_input[row]] = to_float(matrix.exact[row * length + n]);
  }
  return map;
}

// The FFN of a model's first layer.
struct Subject {
  Subject(Model opened, size_t batch) : model(std::move(opened)), tokens(batch) {
    for (const ProductSpec& spec : model.config.specs[0].ffn_products()) {
      maps.push_back(std::visit([](const auto& matrix) { return affine_of(matrix); }, model.matrices(spec)[0]));
    }
  }
  Model model;
  size_t tokens;
  std::vector<Affine> maps;  // gate_up, then down
};

// Packed rows have one scale for each input, and stored rows one for each output, or for each block of a row.
std::deque<Subject> make_subjects(const Path& folder) {
  std::deque<Subject> subjects;
  for (const bool biases : {false, true}) {
    for (const bool ragged : {false, true}) {
      const TinyShape shape{
          .layers = 1, .width = ragged ? 75U : 128, .neurons = ragged ? 150U : 128, .head_size = 16, .biases = biases};
      const Path path = folder / std::to_string(subjects.size());
      write_tiny_model(path, shape);
      subjects.emplace_back(pack_tiny_model(path, path / "packed.hotrow", {.bits = ragged ? 32 : 7.5}), ragged ? 3 : 8);
      const std::vector floats = {WeightType::f16, WeightType::bf16, WeightType::f32};
      write_stored_model(path / "stored.gguf", shape,
                         {ragged ? floats : std::vector{WeightType::q4_1, WeightType::q8_0}});
      subjects.emplace_back(open_gguf_model(path / "stored.gguf"), ragged ? 3 : 8);
    }
  }
  return subjects;
}

class Bench {
 public:
  Bench(Context& context, const Subject& subject, const TileKernel& kernel, bool streams, const Path& cache)
      : subject_(subject),
        layer_(subject.model.config.specs[0]),
        streams_(streams),
        placement_(placement_for(subject.model, streams)),
        kv_cache_(CacheLayout(subject.model, placement_.capacity)),
        weights_(context, subject.model, placement_, kv_cache_, false),
        path_(path_through(context, subject.model, kernel, cache, silent_)),
        stream_(context),
        memory_(context, 3 * slot_floats * sizeof(float), "the test's activations"),
        host_(context, slot_floats * sizeof(float), "the test's activations") {
    weights_.update_views(stream_);
    path_.streams_from = streams ? 1 : SIZE_MAX;
    tiles_.emplace(context, stream_, path_, TiledProducts::limits_for(subject.model, subject.tokens),
                   [](size_t count, FunctionRef<void(size_t)> task) {
                     for (size_t index = 0; index < count; ++index) task(index);
                   });
  }

  // The relative error of gate_up's output as floats; or, with `as_operand`, of what down makes of that output when it
  // is left in the GEMM's own type.
  double error(std::optional<NeuronRule> rule, bool as_operand, std::set<std::string>& seen) {
    const std::vector<float> x = random_floats(subject_.tokens * layer_.width, 1);
    std::ranges::copy(x, host_.host<float>());
    stream_.memset(memory_.device(), 0xFF, memory_.size());
    stream_.copy_to_device(slot(0), host_.host(), std::span(x).size_bytes());

    TiledProduct first =
        product(layer_.gate_up(), {Input::plain, slot(0), narrow(layer_.width), narrow(layer_.width), 1}, 1);
    if (rule && !rule->gated) first.activation = rule->activation;
    const bool activated = tiles_->activates(first), activates_later = rule && !activated;
    const TiledProduct second = product(layer_.down(),
                                        {.kind = activates_later ? Input::activated : Input::plain,
                                         .values = slot(1),
                                         .stride = first.stride,
                                         .width = narrow(layer_.down().inputs),
                                         .uses_per_row = 1,
                                         .rule = rule.value_or(NeuronRule()),
                                         .ups = slot(1) + layer_.down().inputs,
                                         .up_stride = first.stride},
                                        2);
    tiles_->quantize(first);
    const FinishTokensArgs done = run(first, layer_.gate_up(), as_operand ? tiles_->token_args(second) : TokenArgs());
    if (as_operand) run(second, layer_.down(), {});
    if (activated) seen.insert("activation in the epilogue");
    if (done.bias != nullptr) seen.insert("bias in our kernel");
    if (done.output_scales != nullptr) seen.insert("scales in our kernel");
    if (path_.kernel->number == Number::fp8 && done.token_scales == nullptr) seen.insert("scales in the epilogue");

    const TiledProduct& last = as_operand ? second : first;
    stream_.copy_to_host(host_.host(), last.sums, subject_.tokens * last.stride * sizeof(float));
    stream_.synchronize();
    std::vector<float> actual, expected;
    for (size_t token = 0; token < subject_.tokens; ++token) {
      const auto row = std::span(x).subspan(token * layer_.width, layer_.width);
      std::vector<double> y = subject_.maps.front()(std::vector<double>(row.begin(), row.end()));
      for (size_t n = 0; rule && (as_operand || activated) && n < (rule->gated ? layer_.down().inputs : y.size()); ++n)
        y[n] = activation_of(rule->activation, y[n]) * (rule->gated ? y[layer_.down().inputs + n] : 1);
      if (as_operand) y = subject_.maps.back()(std::span(y).first(layer_.down().inputs));
      expected.insert(expected.end(), y.begin(), y.end());
      std::copy_n(host_.host<float>() + token * last.stride, y.size(), std::back_inserter(actual));
    }
    return relative_error(actual, expected);
  }

 private:
  static constexpr size_t slot_floats = 4096;
  static uint32_t narrow(size_t value) { return static_cast<uint32_t>(value); }

  static double activation_of(Activation activation, double x) {
    if (activation == Activation::relu) return std::max(x, 0.0);
    if (activation == Activation::silu) return x / (1 + std::exp(-x));
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }

  // When it streams, the card has half of the coarse rows and a third of the fine ones.
  static Placement placement_for(const Model& model, bool streams) {
    Placement placement{.capacity = {1}, .max_batch = 1, .layers = {LayerPlacement::on_cpu(model.layers[0])}};
    for (const ProductSpec& spec : model.config.specs[0].products) {
      const RowSplit all = RowSplit::all_of(model.matrices(spec)[0]);
      placement.layers[0].rows[spec][0] = streams ? RowSplit{all.coarse / 2, all.fine / 3} : all;
    }
    return placement;
  }

  float* slot(size_t index) const { return memory_.device<float>() + index * slot_floats; }

  TiledProduct product(const ProductSpec& spec, const Input& input, size_t out) const {
    const size_t view = weights_.product(spec).first_view;
    const bool packed = subject_.model.packing.has_value();
    return {.matrix = subject_.model.matrices(spec).data(),
            .packed = packed ? &weights_.host_packed_view(view) : nullptr,
            .stored = packed ? nullptr : &weights_.host_stored_view(view),
            .streams = streams_,
            .input = input,
            .tokens = narrow(subject_.tokens),
            .sums = slot(out),
            .stride = narrow(padded_length(spec.outputs))};
  }

  FinishTokensArgs run(const TiledProduct& product, const ProductSpec& spec, const TokenArgs& next) {
    FinishTokensArgs args = tiles_->multiply(product);
    args.mixer = weights_.product(spec).rotation;
    args.bytes_read = reinterpret_cast<unsigned long long*>(slot(1)) - 1;
    args.next = next;
    tiles_->finish(args, subject_.tokens);
    return args;
  }

  const Subject& subject_;
  const LayerSpec& layer_;
  bool streams_;
  Reporter silent_;
  Placement placement_;
  KvCache kv_cache_;
  Weights weights_;
  PrefillPath path_;
  Stream stream_;
  DeviceBuffer memory_;
  PinnedBuffer host_;
  std::optional<TiledProducts> tiles_;
};

// What the path claims to add, with room for so few samples; and for the 16-bit types, their rounding.
double tolerance_of(const TileKernel& kernel) {
  return kernel.number == Number::fp16   ? 6e-4
         : kernel.number == Number::bf16 ? 5e-3
                                         : 1.3 * std::sqrt(kernel.added_error);
}

}  // namespace

TEST_CASE("tiles: every kernel matches a reference, with each scale mode, bias, activation and output type") {
  const TemporaryFolder folder;
  const std::deque<Subject> subjects = make_subjects(folder.path());
  const std::optional<NeuronRule> rules[] = {std::nullopt, NeuronRule{Activation::relu, false},
                                             NeuronRule{Activation::gelu_tanh, false},
                                             NeuronRule{Activation::silu, true}};
  const bool standin = standin::find_control() != nullptr;
  std::set<std::string> seen;
  std::set<const TileKernel*> tested;
  for (const int sm : standin ? std::vector{61, 75, 86, 89, 90, 120} : std::vector{0}) {
    const auto context = open_gpu({.sm = sm, .sm_count = 2});
    size_t turn = sm;
    for (const TileKernel& kernel : tile_kernels) {
      if (context->facts().sm < kernel.least_sm) continue;
      tested.insert(&kernel);
      for (const Subject& subject : subjects) {
        const bool streams = turn++ % 3 == 0;
        Bench bench(*context, subject, kernel, streams, folder.path() / "no cache");
        for (const std::optional<NeuronRule>& rule : rules) {
          for (const bool as_operand : {false, true}) {
            INFO("sm ", sm, ", kernel ", &kernel - tile_kernels, ", ", subject.model.path, ", rule ", &rule - rules,
                 ", as operand ", as_operand, ", streams ", streams);
            CHECK(bench.error(rule, as_operand, seen) < tolerance_of(kernel) * (as_operand ? 2 : 1));
          }
        }
      }
    }
  }
  if (!standin) return;
  CHECK(tested.size() == std::size(tile_kernels));
  CHECK(seen.size() == 4);
}

}  // namespace hotrow::test

// What scheduler/plan/costs.h assumes, as this machine has it.
#include <fmt/core.h>

#include <cstring>

#include "gpu/kernels/transfer.h"
#include "runtime/decoder/decoder.h"
#include "scheduler/measure/benchmark.h"
#include "tests/gpu_check/check.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

void print_constant(std::string_view what, double measured, double assumed, double unit, std::string_view unit_name) {
  print_figure("Planner", what,
               fmt::format("{:.1f} {}; it assumes {:.0f}", measured / unit, unit_name, assumed / unit));
}

void measure_bandwidths(Rig& rig) {
  gpu::Context& context = *rig.context;
  const size_t size = std::min<size_t>(rig.lengths.copied_bytes, context.free_bytes() / 2), pieces = size / MiB;
  const Buffer<std::byte> host(size);
  const gpu::PinnedBuffer pinned(context, size, "the copies");
  const gpu::DeviceBuffer device(context, size + sizeof(uint32_t), "the copies");
  std::memset(host.data(), 1, size);
  gpu::Stream stream(context);
  const auto rate_of = [&](FunctionRef<void()> queue) {
    return static_cast<double>(size) / seconds_for([&] {
             queue();
             stream.synchronize();
           });
  };
  const double staging = rate_of([&] {
    rig.team.run(pieces, [&](size_t piece, size_t /*thread*/) {
      std::memcpy(pinned.host(piece * MiB), &host[piece * MiB], MiB);
    });
  });
  const double bus = rate_of([&] { stream.copy_to_device(device.device(), pinned.host(), size); });
  const double card = rate_of([&] {
    stream.launch(context.kernels().read_memory,
                  {8 * static_cast<size_t>(context.facts().sm_count), gpu::block_threads},
                  {device.device(), size / 16, device.device<uint32_t>(size)});
  });
  const double streamed = StreamingCosts().stream_bytes_per_second;
  print_constant("A plain read of the card's memory", card, CostModel().gpu_bytes_per_second, 1e9, "GB/s");
  print_constant("A plain read of host memory", stream_bandwidth(rig.team, host.span()),
                 CostModel().cpu_bytes_per_second, 1e9, "GB/s");
  print_constant("Copying into pinned memory", staging, streamed, 1e9, "GB/s");
  print_constant("Copying from there to the card", bus, streamed, 1e9, "GB/s");
}

// On a model so narrow that reading its weights takes no time.
void measure_fixed_costs(Rig& rig) {
  TinyShape shape = shape_named("small");
  shape.layers = rig.lengths.decoded / 2;
  const GeneratedModel generated(shape, usual_packing);
  const Model& model = generated.model();
  const std::vector<Token> tokens = random_tokens(rig.lengths.decoded, shape.vocabulary, 3);
  const auto token_seconds = [&](const Placement& placement) {
    SplitBackend split(*rig.context, rig.team, model, placement);
    const double seconds = seconds_for([&] {
      Decoder decoder(model.config, split);
      for (const Token token : tokens) decoder.decode(token);
    });
    return seconds / static_cast<double>(tokens.size());
  };
  Placement placement = place_share(model, tokens.size(), 1);
  const double alone = token_seconds(placement);
  size_t products = 0;
  for (LayerPlacement& layer : placement.layers) {
    for (std::vector<RowSplit>& rows : layer.rows) rows.front().coarse /= 2;
    products += layer.rows.size();
  }
  const double shared = token_seconds(placement);
  print_constant("A step on the GPU, however small", alone / static_cast<double>(products + shape.layers),
                 CostModel().gpu_step_seconds, 1e-6, "µs");
  print_constant("A hand-over to the CPU", (shared - alone) / static_cast<double>(products),
                 CostModel().handover_seconds, 1e-6, "µs");
}

void measure_cpu_products(Rig& rig) {
  TinyShape shape = shape_8b;
  shape.layers = 1;
  shape.vocabulary = 256;
  const GeneratedModel generated(shape, usual_packing);
  const ModelConfig& config = generated.model().config;
  const std::vector<Token> tokens = random_tokens(rig.lengths.prompt, shape.vocabulary, 4);
  cpu::Device cpu(rig.team, generated.model(), tokens.size(), tokens.size());
  const double seconds = seconds_for([&] { Decoder(config, cpu).prefill(tokens); });
  print_constant("The CPU's prefill", static_cast<double>(config.layer_weights() * tokens.size()) / seconds,
                 StreamingCosts::for_threads(rig.team.threads()).cpu_products_per_second, 1e9, "G products/s");
}

}  // namespace

void measure_constants(Rig& rig) {
  measure_bandwidths(rig);
  measure_fixed_costs(rig);
  measure_cpu_products(rig);
}

}  // namespace hotrow::test

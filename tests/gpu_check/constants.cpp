// What scheduler/plan/costs.h assumes, as this machine has it.
#include <fmt/core.h>

#include "runtime/decoder/decoder.h"
#include "scheduler/check/machine_rates.h"
#include "tests/gpu_check/check.h"
#include "tests/support/split_checks.h"

namespace hotrow::test {
namespace {

void print_constant(std::string_view what, double measured, double assumed, double unit, std::string_view unit_name) {
  print_figure("Planner", what,
               fmt::format("{:.1f} {}; it assumes {:.0f}", measured / unit, unit_name, assumed / unit));
}

void print_rates(Rig& rig) {
  const uint64_t bytes = std::min<uint64_t>(rig.lengths.copied_bytes, rig.context->free_bytes() / 2);
  const MachineRates rates = measure_rates(*rig.context, rig.team, bytes),
                     usual = MachineRates::usual(rig.team.threads());
  print_constant("A plain read of the card's memory", rates.gpu_bytes_per_second, usual.gpu_bytes_per_second, 1e9,
                 "GB/s");
  print_constant("A plain read of host memory", rates.cpu_bytes_per_second, usual.cpu_bytes_per_second, 1e9, "GB/s");
  print_constant("Streaming to the card", rates.stream_bytes_per_second, usual.stream_bytes_per_second, 1e9, "GB/s");
  print_constant("The CPU's prefill", rates.cpu_products_per_second, usual.cpu_products_per_second, 1e9,
                 "G products/s");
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

}  // namespace

void measure_constants(Rig& rig) {
  print_rates(rig);
  measure_fixed_costs(rig);
}

}  // namespace hotrow::test

#pragma once

#include "predictor/placement/observer.h"
#include "scheduler/plan/costs.h"
#include "tests/standin/control.h"
#include "tests/support/split_checks.h"

// Machines for the stand-in's clock. docs/standin.md has where the figures come from.
namespace hotrow::test {

constexpr double simulated_kernel_us = 3.7;
const standin::Settings rtx_3060{.vram_mib = 12288,
                                 .sm = 86,
                                 .sm_count = 28,
                                 .vram_gb_s = 320,
                                 .l2_gb_s = 900,
                                 .l2_mib = 3,
                                 .instructions_t_s = 4.3,
                                 .tensor_t_s = 36,
                                 .pcie_gb_s = 12,
                                 .kernel_us = simulated_kernel_us,
                                 .geforce = true};
const standin::Settings rtx_3090{.vram_mib = 24576,
                                 .sm = 86,
                                 .sm_count = 82,
                                 .vram_gb_s = 832,
                                 .l2_gb_s = 2300,
                                 .l2_mib = 6,
                                 .instructions_t_s = 12,
                                 .tensor_t_s = 100,
                                 .pcie_gb_s = 25,
                                 .kernel_us = simulated_kernel_us,
                                 .geforce = true};
const standin::Settings h100{.vram_mib = 81920,
                             .sm = 90,
                             .sm_count = 132,
                             .vram_gb_s = 3064,
                             .l2_gb_s = 5500,
                             .l2_mib = 50,
                             .instructions_t_s = 19.6,
                             .tensor_t_s = 690,
                             .pcie_gb_s = 55,
                             .kernel_us = simulated_kernel_us};

constexpr MachineRates desktop_cpu{
    .cpu_products_per_second = 0.6e12, .cpu_bytes_per_second = 32e9, .gpu_bytes_per_second = 320e9};

// Moves the simulated clock by what the CPU reads of its own rows, or by its arithmetic if that takes longer.
class CpuClock final : public ProductObserver {
 public:
  CpuClock(const Model& model, const Placement& placement, const MachineRates& rates)
      : model_(model), placement_(placement), rates_(rates) {}

  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override {
    const Matrix& matrix = model_.matrices(product)[expert];
    const RowSplit split = placement_.layers[product.layer].rows[product][expert];
    const double share = 1 - static_cast<double>(split.coarse) / RowSplit::all_of(matrix).coarse;
    const double products = share * static_cast<double>(uses.size() * product.weights());
    const auto* packed = std::get_if<PackedMatrix>(&matrix);
    const bool selects = packed != nullptr && uses.size() == 1 && model_.packing->lambda > 0;
    const size_t all_bytes = packed != nullptr ? packed->codes.size() : std::get<SourceMatrix>(matrix).bytes();
    const double bytes =
        selects ? bytes_selected(model_, *packed, split, uses.front()) : share * static_cast<double>(all_bytes);
    if (product.routed && product.to == Port::neurons) expert_uses += uses.size();
    const double step = std::max(bytes / rates_.cpu_bytes_per_second, products / rates_.cpu_products_per_second);
    standin::control().advance_host(step);
    seconds += step;
  }

  double seconds = 0;
  size_t expert_uses = 0;

 private:
  const Model& model_;
  const Placement& placement_;
  MachineRates rates_;
};

}  // namespace hotrow::test

#pragma once

#include <optional>
#include <string>

#include "cpu/team.h"
#include "gpu/prefill/path.h"

// Small random models run on both devices, so that a card or driver that computes wrongly is caught before it answers.
namespace hotrow {

constexpr std::string_view self_check_fix =
    "update the driver, try --no-dependent-launch, --no-cuda-graphs and --no-queue-ahead, and report it with the "
    "results of scripts/gpu-check";

// False if the user has set HOTROW_SELF_CHECK=0.
bool wants_self_check();

// Each returns what the GPU got wrong, if anything. The driver's own failures are DriverErrors.
// This one takes the kinds of layers and weights that `model` has. A kind that passes is remembered in the user's cache
// for this program, card and driver, and is not checked again.
std::optional<std::string> check_kernels_for(const Model& model, gpu::Context& context, cpu::Team& team,
                                             const gpu::GemmRequest& request);
std::optional<std::string> check_all_kernels(gpu::Context& context, cpu::Team& team);

}  // namespace hotrow

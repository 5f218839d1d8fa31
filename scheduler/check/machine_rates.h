#pragma once

#include "cpu/team.h"
#include "gpu/driver/context.h"
#include "scheduler/plan/costs.h"

namespace hotrow {

// Bytes a second for a plain read of `memory` by the whole team: the ceiling for decoding.
double stream_bandwidth(cpu::Team& team, Bytes memory);

// Takes about a second, and `bytes` of each device's memory meanwhile.
MachineRates measure_rates(gpu::Context& context, cpu::Team& team, uint64_t bytes);

// Measured once for a CPU, its threads and a card, and kept in the user's cache: plans round differently, so rates
// that changed from run to run would change a seed's answer. They are the usual ones where they cannot be kept, or
// where `budget` is too small to measure in.
MachineRates kept_rates(std::string_view cpu_name, gpu::Context& context, cpu::Team& team, uint64_t budget,
                        bool measure_again);

}  // namespace hotrow

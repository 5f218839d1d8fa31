#pragma once

#include "cpu/team.h"
#include "predictor/calibration/calibration.h"
#include "runtime/base/buffer.h"

namespace hotrow {

// The section of a PackedVocabulary. `inputs` describes what a head is multiplied by; an embedding has none.
Buffer<std::byte> encode_vocabulary(cpu::Team& team, const DenseMatrix& weights, std::string_view name,
                                    const InputStatistics* inputs);

}  // namespace hotrow

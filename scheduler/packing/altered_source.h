#pragma once

#include "scheduler/observe/passages.h"

namespace hotrow {

// Points a layer's matrices at other weights, whose memory it adds to `copies`.
using AlterLayer = FunctionRef<void(size_t index, Layer& layer, std::vector<Buffer<std::byte>>& copies)>;

// The KL from `source` of `altered`, a copy of it, whose layers are altered one at a time as the text reaches them.
// `reference` has been through the source's layers.
double kl_of_altered(cpu::Team& team, const Model& source, Model altered, AlterLayer alter, Passages& reference,
                     std::string_view task, Reporter& reporter);

}  // namespace hotrow

#pragma once

#include "scheduler/packing/estimate.h"

namespace hotrow {

// Writes `target`, working in the folder `target`.work or under `kept_work`, from where an interrupted call resumes.
// The caller holds a lock on `target`. `fingerprint` identifies the source's content.
void pack_model(cpu::Team& team, const Model& source, uint64_t fingerprint, const PackOptions& options,
                const Path& target, Reporter& reporter);

}  // namespace hotrow

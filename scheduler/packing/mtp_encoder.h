#pragma once

#include "cpu/team.h"
#include "runtime/formats/container.h"
#include "runtime/model/model.h"

namespace hotrow {

// Writes a source's MTP block with all its matrices as side matrices. No text runs through it, so nothing is
// calibrated.
void encode_mtp_block(cpu::Team& team, const MtpBlock& block, ContainerWriter& writer);

}  // namespace hotrow

#pragma once

#include "cpu/team.h"
#include "runtime/tokenizer/tokenizer.h"
#include "scheduler/store/model_request.h"

namespace hotrow {

// Downloads and packs as needed; a ready pack needs no source. `check` sees the config before any such long step, and
// may throw.
Model open_model(cpu::Team& team, const ModelRequest& request, FunctionRef<void(const ModelConfig&)> check,
                 Reporter& reporter);

// Neither needs weights.
Path locate_without_weights(const ModelRequest& request, Reporter& reporter);
Tokenizer open_tokenizer(const ModelRequest& request, Reporter& reporter);

}  // namespace hotrow

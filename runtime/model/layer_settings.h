#pragma once

#include "runtime/model/config.h"
#include "runtime/model/settings.h"

namespace hotrow {

// Gives `config`, which has its sizes, each layer's spec and the RoPEs or ALiBi slopes that those use.
void read_layers(const Settings& settings, ModelConfig& config);

}  // namespace hotrow

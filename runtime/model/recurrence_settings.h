#pragma once

#include "runtime/model/config.h"
#include "runtime/model/settings.h"

namespace hotrow {

// The mixer of the model's recurrent layers. `config` has its sizes already.
MixerSpec read_recurrence(const Settings& settings, const ModelConfig& config);

}  // namespace hotrow

#pragma once

#include "runtime/model/config.h"
#include "runtime/model/settings.h"

// The settings of a model with several residual streams, and of the n-gram features that are added to those.
namespace hotrow {

StreamSpec read_streams(const Settings& settings, const ModelConfig& config);
NgramSpec read_ngrams(const Settings& settings, const ModelConfig& config, size_t layer);

}  // namespace hotrow

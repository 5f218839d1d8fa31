#pragma once

#include "runtime/base/json.h"
#include "runtime/formats/tensor_store.h"
#include "runtime/loading/gguf_keys.h"
#include "runtime/model/architecture.h"

namespace hotrow {

constexpr auto window_pattern_key = "attention.sliding_window_pattern";
constexpr auto windowed_head_key = "attention.key_length_swa";

// Adds to the config.json of a GGUF file the kind of each layer, and the sizes of its recurrent mixer.
void add_layer_settings(const GgufKeys& keys, const Architecture& architecture, TensorStore& store, size_t layers,
                        Json& config);

}  // namespace hotrow

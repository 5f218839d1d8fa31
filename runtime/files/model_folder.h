#pragma once

#include "runtime/base/units.h"
#include "runtime/model/model.h"

namespace hotrow {

constexpr uint64_t max_document_bytes = 256 * MiB;

// The small files that are read from a Hugging Face folder. vocab.json and merges.txt serve only without
// tokenizer.json.
std::vector<const char*> folder_document_names(bool has_tokenizer_json);

// The small files of a Hugging Face folder, and its name: a Model with no config or weights.
Model open_folder_documents(const Path& folder);

// The whole model, with every tensor's shape checked. Weights are mapped, not read.
Model open_model_folder(const Path& folder);

}  // namespace hotrow

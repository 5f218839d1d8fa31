#pragma once

#include "runtime/base/units.h"
#include "runtime/model/model.h"

namespace hotrow {

constexpr uint64_t max_document_bytes = 256 * MiB;

// The small files that are read from a Hugging Face folder. vocab.json and merges.txt serve only without
// tokenizer.json.
std::vector<const char*> folder_document_names(bool has_tokenizer_json);

// Whether a file, named from the folder, is a chat template or pooling rule that only some models have. These are not
// among Model::files, so they are no part of the model's fingerprint.
bool is_extra_document_file(std::string_view name);
// Gives `packed` the extra documents that its source has now.
void copy_extra_documents(const Model& source, Model& packed);

// The small files of a Hugging Face folder, and its name: a Model with no config or weights.
Model open_folder_documents(const Path& folder);

// The whole model, with every tensor's shape checked. Weights are mapped, not read.
Model open_model_folder(const Path& folder);

}  // namespace hotrow

#pragma once

#include "scheduler/observe/passages.h"

// The long part of packing: two passes over the layers, which leave a draft's files in the work folder.
namespace hotrow {

Path layer_file(const Path& folder, size_t layer);
Path vocabulary_file(const Path& folder);

// Writes those that are missing. Afterwards `reference` has been through all of the source's layers.
void write_draft_files(cpu::Team& team, Model source, Passages& calibration, Passages& reference, const Path& folder,
                       Reporter& reporter);

}  // namespace hotrow

#pragma once

#include "runtime/base/file.h"
#include "runtime/model/activation.h"

namespace hotrow {

// Keeps the folder only if it holds sound work on this source by this version. Returns the bytes that it holds.
uint64_t prepare_work_folder(const Path& folder, uint64_t fingerprint, Activation activation);

}  // namespace hotrow

#pragma once

#include "runtime/base/file.h"

// A blob in the Hugging Face cache is named by its checksum, so damage to it can be found without the network.
namespace hotrow::hub {

// Whether `path` is a blob, or a snapshot's link to one, whose content no longer has its checksum. One that was found
// sound before is read again only if its size, time or inode has changed, or with `read_again`.
bool is_damaged(const Path& path, Reporter& reporter, bool read_again = false);

// For a blob whose checksum has just been checked.
void record_sound(const Path& blob);

}  // namespace hotrow::hub

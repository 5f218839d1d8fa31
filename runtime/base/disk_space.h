#pragma once

#include <vector>

#include "runtime/base/file.h"

namespace hotrow {

struct DiskNeed {
  Path folder;  // it need not exist yet
  uint64_t bytes = 0;
};

// Throws unless each folder can be written, and each file system has room for all its folders' needs at once.
// `purpose` completes "... needs 2 GiB".
void require_disk_space(const std::vector<DiskNeed>& needs, std::string_view purpose);

}  // namespace hotrow

#include "runtime/base/disk_space.h"

#include <sys/stat.h>
#include <unistd.h>

#include <map>

namespace hotrow {

void require_disk_space(const std::vector<DiskNeed>& needs, std::string_view purpose) {
  std::map<dev_t, DiskNeed> totals;
  for (const DiskNeed& need : needs) {
    Path folder = absolute(need.folder);
    while (!exists(folder)) folder = folder.parent_path();
    struct stat status {};
    if (stat(folder.c_str(), &status) != 0 || access(folder.c_str(), W_OK) != 0) {
      throw_file_error("write", need.folder, errno);
    }
    totals.try_emplace(status.st_dev, DiskNeed{folder}).first->second.bytes += need.bytes;
  }
  for (const auto& [device, total] : totals) require_disk_space(total.folder, total.bytes, purpose);
}

}  // namespace hotrow

#include "scheduler/packing/work_folder.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/formats/container.h"

namespace hotrow {
namespace {

bool holds_damage(const Path& folder) {
  try {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().filename() != "identity" && entry.path().extension() != ".tmp") {
        Container(entry.path()).verify(1, false);
      }
    }
    return false;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

uint64_t prepare_work_folder(const Path& folder, uint64_t fingerprint, Activation activation) {
  const std::string identity =
      fmt::format("hotrow {} packing {:016x} with activation {} in format {}\n", HOTROW_VERSION, fingerprint,
                  static_cast<int>(activation), container_version);
  const Path label = folder / "identity";
  if (exists(label) && (read_file(label, KiB) != identity || holds_damage(folder))) remove_all(folder);
  if (exists(folder) && !exists(label) && !is_empty(folder)) {
    throw Error(fmt::format("{} is in the way, and is not hotrow's work folder", folder.string()),
                "move it, or choose another output file");
  }
  make_directories(folder);
  chmod(folder.c_str(), S_IRWXU);  // it holds a copy of weights that may be private
  if (!exists(label)) write_file_atomically(label, bytes_of(identity));
  uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

}  // namespace hotrow

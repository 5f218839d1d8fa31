#include "runtime/hub/damage.h"

#include <fmt/core.h>

#include "runtime/base/memo.h"
#include "runtime/base/units.h"
#include "runtime/hub/checksum.h"
#include "runtime/hub/names.h"

namespace hotrow::hub {
namespace {

bool is_blob(const Path& path) { return path.parent_path().filename() == "blobs" && is_hash(path.filename().native()); }

// Kept in hotrow's own cache, since a shared Hub cache is often read-only.
Memo status_when_sound(const Path& blob) { return {"checked", weakly_canonical(absolute(blob)).native()}; }

}  // namespace

bool is_damaged(const Path& path, Reporter& reporter, bool read_again) {
  if (!is_regular_file(path)) return false;
  const Path blob = !is_blob(path) && is_symlink(path) ? path.parent_path() / read_symlink(path) : path;
  if (!is_blob(blob)) return false;
  const Memo memo = status_when_sound(blob);
  const std::string status = describe_status(blob);
  if (!read_again && memo.read() == status) return false;
  if (file_size(blob) >= GiB) {
    reporter.note(fmt::format("checking {} ({})", path.filename().string(), format_bytes(file_size(blob))));
  }
  if (matches_checksum(blob, blob.filename().native())) {
    memo.write(status);
    return false;
  }
  memo.erase();
  return true;
}

void record_sound(const Path& blob) { status_when_sound(blob).write(describe_status(blob)); }

}  // namespace hotrow::hub

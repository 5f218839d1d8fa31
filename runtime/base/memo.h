#pragma once

#include <string>

#include "runtime/base/file.h"

namespace hotrow {

// hotrow's own folder in the user's cache.
Path own_cache_folder();
// The file in its subfolder `kind` that stands for `key`.
Path cache_file_for(std::string_view kind, std::string_view key);

// A few bytes in the user's cache that save work in a later run. A cache that is read-only, full or missing only
// forgets them, so nothing here throws.
struct Memo {
  std::string_view kind;
  std::string key;

  std::string read() const;  // empty if there is none
  // Touches nothing if `content` is there already. If it fails, the old content stays.
  void write(std::string_view content) const;
  void erase() const;
};

// A line that changes whenever the file's content does.
std::string describe_status(const Path& path);

}  // namespace hotrow

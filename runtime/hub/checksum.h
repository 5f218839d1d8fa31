#pragma once

#include <string_view>

#include "runtime/base/file.h"

namespace hotrow::hub {

// `checksum` is in hexadecimal: 64 digits for the content's SHA-256, or 40 for its git blob hash.
bool matches_checksum(const Path& path, std::string_view checksum);

}  // namespace hotrow::hub

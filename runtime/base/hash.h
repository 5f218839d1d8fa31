#pragma once

#include <xxhash.h>

#include "runtime/base/file.h"

namespace hotrow {

// XXH3: finds damage and change, not forgery. Pass one hash as the seed of the next to chain them.
inline uint64_t hash_bytes(Bytes bytes, uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace hotrow

#pragma once

#include "gpu/driver/stream.h"
#include "runtime/base/file.h"

// In bytes a second, by the card's own clock: the best of a few runs. They wait for the stream.
namespace hotrow::gpu {

// A plain read of the card's `memory`. It overwrites `spare_word`, which is there too.
double read_bandwidth(Context& context, Stream& stream, Bytes memory, uint32_t* spare_word);
double copy_bandwidth(Context& context, Stream& stream, void* device, Bytes pinned);

}  // namespace hotrow::gpu

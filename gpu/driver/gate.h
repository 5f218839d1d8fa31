#pragma once

#include <optional>
#include <string>

#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"

namespace hotrow::gpu {

// Holds a stream until the host lets it go on, so that work can be queued before its input exists. While it is closed,
// the host must not wait for anything behind it, nor free memory.
class Gate {
 public:
  // `stream` must outlive it.
  Gate(Context& context, Stream& stream);
  Gate(const Gate&) = delete;
  ~Gate() { open(); }

  // It must be open.
  void close();
  void open();

  // Tries it out, and says why nothing can be queued behind it, if that is so.
  std::optional<std::string> find_obstacle();

 private:
  const Context& context_;
  Stream& stream_;
  PinnedBuffer counter_;
  uint32_t closings_ = 0;
};

}  // namespace hotrow::gpu

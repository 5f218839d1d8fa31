#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

#include "gpu/driver/context.h"

namespace hotrow::gpu {

struct Extent {
  Extent(size_t width = 1, size_t height = 1, size_t depth = 1) : x(width), y(height), z(depth) {}
  unsigned x, y, z;
};

struct LaunchShape {
  Extent grid;
  Extent block;
  size_t shared_bytes = 0;  // dynamic
  // From sm_90, lets the kernel start before the previous one ends. It must call wait_for_previous_kernel().
  bool overlap_previous = false;
};

// A point in a stream. One that was never recorded counts as reached.
class Event {
 public:
  enum class Timing { off, on };
  explicit Event(Context& context, Timing timing = Timing::off);

  void synchronize() const;
  // Whether it has been reached. Does not block.
  bool query() const;
  // Both events must have timing on and have been reached.
  double seconds_since(const Event& start) const;

 private:
  friend class Stream;
  Owned handle_;
};

// Work that runs in order, and is ordered with other streams only by events. All but synchronize() only queue,
// so a kernel's fault is thrown by a later call.
class Stream {
 public:
  explicit Stream(Context& context);

  // For a library that queues work itself.
  void* handle() const { return handle_.get(); }

  // Host memory should be pinned, and stays in use until the stream gets there. Size 0 does nothing.
  void copy_to_device(void* device, const void* host, size_t bytes);
  void copy_to_host(void* host, const void* device, size_t bytes);
  void copy_on_device(void* to, const void* from, size_t bytes);
  void memset(void* device, uint8_t value, size_t bytes);

  template <class Args>
  void launch(const Kernel<Args>& kernel, const LaunchShape& shape, std::type_identity_t<Args> args) {
    static_assert(std::is_trivially_copyable_v<Args>);
    launch_untyped(kernel, shape, &args);
  }

  void record(Event& event);
  // Later work waits for the event's latest record so far.
  void wait(const Event& event);
  // Later work waits until `counter`, which the host may write, has reached `value`. They are compared cyclically.
  void wait(const uint32_t* counter, uint32_t value);
  void synchronize() const;
  // Whether all work has finished. Does not block.
  bool query() const;

 private:
  friend class Graph;
  void launch_untyped(const UntypedKernel& kernel, const LaunchShape& shape, void* args);

  Owned handle_;
};

// Work recorded once and replayed with one call. Arguments, addresses and shapes are frozen, so whatever changes
// between replays must be in memory that the kernels read.
class Graph {
 public:
  // Records what `queue_work` queues on `stream`, without running it. It must not allocate, free or synchronise.
  Graph(Stream& stream, const std::function<void()>& queue_work);

  void replay(Stream& stream) const;

 private:
  Owned executable_;
};

}  // namespace hotrow::gpu

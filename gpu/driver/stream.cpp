#include "gpu/driver/stream.h"

#include <fmt/core.h>

#include "gpu/driver/driver.h"
#include "gpu/driver/error.h"

namespace hotrow::gpu {
namespace {

Context& context_of(const Owned& resource) { return *resource.get_deleter().context; }
const Driver& bind_owner(const Owned& resource) { return context_of(resource).bind(); }
cuda::Address address_of(const void* device) { return reinterpret_cast<cuda::Address>(device); }

bool is_ready(int result, std::string_view call) {
  if (result == code::not_ready) return false;
  check(result, call);
  return true;
}

}  // namespace

Event::Event(Context& context, Timing timing) {
  cuda::Handle event = nullptr;
  check(context.bind().cuEventCreate(&event, timing == Timing::on ? 0 : cuda::event_disable_timing), "cuEventCreate");
  handle_ = context.own(event, [](const Driver& driver, void* handle) { driver.cuEventDestroy(handle); });
}

void Event::synchronize() const { check(bind_owner(handle_).cuEventSynchronize(handle_.get()), "cuEventSynchronize"); }

bool Event::query() const { return is_ready(bind_owner(handle_).cuEventQuery(handle_.get()), "cuEventQuery"); }

double Event::seconds_since(const Event& start) const {
  float milliseconds = 0;
  check(bind_owner(handle_).cuEventElapsedTime(&milliseconds, start.handle_.get(), handle_.get()),
        "cuEventElapsedTime");
  return milliseconds * 1e-3;
}

Stream::Stream(Context& context) {
  cuda::Handle stream = nullptr;
  check(context.bind().cuStreamCreate(&stream, cuda::stream_non_blocking), "cuStreamCreate");
  handle_ = context.own(stream, [](const Driver& driver, void* handle) { driver.cuStreamDestroy(handle); });
}

void Stream::copy_to_device(void* device, const void* host, size_t bytes) {
  if (bytes == 0) return;
  check(bind_owner(handle_).cuMemcpyHtoDAsync(address_of(device), host, bytes, handle_.get()), "cuMemcpyHtoDAsync");
}

void Stream::copy_to_host(void* host, const void* device, size_t bytes) {
  if (bytes == 0) return;
  check(bind_owner(handle_).cuMemcpyDtoHAsync(host, address_of(device), bytes, handle_.get()), "cuMemcpyDtoHAsync");
}

void Stream::copy_on_device(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  check(bind_owner(handle_).cuMemcpyDtoDAsync(address_of(to), address_of(from), bytes, handle_.get()),
        "cuMemcpyDtoDAsync");
}

void Stream::memset(void* device, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  check(bind_owner(handle_).cuMemsetD8Async(address_of(device), value, bytes, handle_.get()), "cuMemsetD8Async");
}

void Stream::launch_untyped(const UntypedKernel& kernel, const LaunchShape& shape, void* args) {
  cuda::LaunchAttribute overlap{.id = cuda::launch_programmatic_serialization, .value = {1}};
  const cuda::LaunchConfig config{.grid = {shape.grid.x, shape.grid.y, shape.grid.z},
                                  .block = {shape.block.x, shape.block.y, shape.block.z},
                                  .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
                                  .stream = handle_.get(),
                                  .attributes = &overlap,
                                  .attribute_count = shape.overlap_previous && kernel.can_overlap ? 1U : 0U};
  const int result = bind_owner(handle_).cuLaunchKernelEx(&config, kernel.function, &args, nullptr);
  if (result == code::success) return;
  throw DriverError("cuLaunchKernelEx", result,
                    fmt::format("launching {} with grid {}x{}x{}, block {}x{}x{} and {} bytes of shared memory",
                                kernel.name, shape.grid.x, shape.grid.y, shape.grid.z, shape.block.x, shape.block.y,
                                shape.block.z, shape.shared_bytes));
}

void Stream::record(Event& event) {
  check(bind_owner(handle_).cuEventRecord(event.handle_.get(), handle_.get()), "cuEventRecord");
}

void Stream::wait(const Event& event) {
  check(bind_owner(handle_).cuStreamWaitEvent(handle_.get(), event.handle_.get(), 0), "cuStreamWaitEvent");
}

void Stream::wait(const uint32_t* counter, uint32_t value) {
  check(bind_owner(handle_).cuStreamWaitValue32(handle_.get(), address_of(counter), value, cuda::wait_value_at_least),
        "cuStreamWaitValue32");
}

void Stream::synchronize() const {
  check(bind_owner(handle_).cuStreamSynchronize(handle_.get()), "cuStreamSynchronize");
}

bool Stream::query() const { return is_ready(bind_owner(handle_).cuStreamQuery(handle_.get()), "cuStreamQuery"); }

Graph::Graph(Stream& stream, const std::function<void()>& queue_work) {
  Context& context = context_of(stream.handle_);
  const Driver& driver = context.bind();
  // Thread-local, so that other threads may allocate and synchronise meanwhile.
  check(driver.cuStreamBeginCapture(stream.handle_.get(), cuda::capture_thread_local), "cuStreamBeginCapture");

  Owned recording;
  const auto end_capture = [&] {
    cuda::Handle graph = nullptr;
    const int result = driver.cuStreamEndCapture(stream.handle_.get(), &graph);
    recording = context.own(graph, [](const Driver& owner, void* handle) { owner.cuGraphDestroy(handle); });
    return result;
  };
  try {
    queue_work();
  } catch (...) {
    end_capture();  // or the stream would stay unusable
    throw;
  }
  check(end_capture(), "cuStreamEndCapture");

  cuda::Handle executable = nullptr;
  check(driver.cuGraphInstantiateWithFlags(&executable, recording.get(), 0), "cuGraphInstantiateWithFlags");
  executable_ = context.own(executable, [](const Driver& owner, void* handle) { owner.cuGraphExecDestroy(handle); });
}

void Graph::replay(Stream& stream) const {
  check(bind_owner(executable_).cuGraphLaunch(executable_.get(), stream.handle_.get()), "cuGraphLaunch");
}

}  // namespace hotrow::gpu

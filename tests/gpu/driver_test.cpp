// These cases hold on a real driver too.

#include <doctest/doctest.h>

#include <algorithm>
#include <thread>

#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "gpu/kernels/probe.h"
#include "runtime/base/units.h"
#include "tests/standin/fixture.h"
#include "tests/support/helpers.h"

namespace hotrow::gpu {
namespace {

using test::contains;
using test::driver_code_of;

// Each launch adds `bytes` times the square of the value that fills `vector` to `sum`.
struct SumOfSquares {
  static constexpr size_t bytes = 4000;
  std::unique_ptr<Context> context = test::open_gpu();
  DeviceBuffer vector{*context, bytes, "a vector"};
  DeviceBuffer sum{*context, 4, "a sum"};
  PinnedBuffer host{*context, bytes, "staging"};
  Stream stream{*context};

  SumOfSquares() { stream.memset(sum.device(), 0, 4); }
  void launch(const int8_t* input, const LaunchShape& shape = {4, 256}) {
    stream.launch(context->kernels().probe_dot, shape, {input, input, sum.device<int32_t>(), bytes / 4});
  }
  int32_t result() {
    stream.copy_to_host(host.host(), sum.device(), 4);
    stream.synchronize();
    return *host.host<int32_t>();
  }
};

TEST_CASE_FIXTURE(SumOfSquares, "the probe describes the device and keeps none of its memory") {
  CHECK(context->facts().sm >= 61);
  CHECK(context->facts().sm_count > 0);
  CHECK(context->facts().shared_bytes_per_block >= 48 * KiB);
  CHECK(context->free_bytes() < context->facts().total_bytes);
  CHECK(contains(context->library_path(), "libcuda.so"));
  CHECK(context->allocated_bytes() == bytes + 4);
}

TEST_CASE("buffers are counted through moves, and an empty one is allowed") {
  const auto context = test::open_gpu();
  DeviceBuffer first(*context, 3 * MiB, "the first");
  DeviceBuffer second(*context, MiB, "the second");
  second = std::move(first);
  const DeviceBuffer empty(*context, 0, "an empty hot set");
  CHECK(second.size() == 3 * MiB);
  CHECK(empty.size() == 0);
  CHECK(context->allocated_bytes() == 3 * MiB);
  CHECK(context->peak_bytes() == 4 * MiB);
}

TEST_CASE_FIXTURE(SumOfSquares, "running out of memory names the purpose and leaves the context usable") {
  const std::string error =
      test::error_of([&] { const DeviceBuffer huge(*context, 2 * context->facts().total_bytes, "the KV cache"); });
  CHECK(contains(error, "cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY (2) while allocating"));
  CHECK(contains(error, "for the KV cache"));
  CHECK(result() == 0);
}

TEST_CASE_FIXTURE(SumOfSquares, "a kernel reads pinned host memory") {
  std::fill_n(host.host<int8_t>(), bytes, -3);
  launch(host.device<int8_t>(), {1, 1024});
  CHECK(result() == 9 * bytes);
}

TEST_CASE_FIXTURE(SumOfSquares, "an event orders two streams, one of them fed by another thread") {
  Stream copies(*context);
  Event copied(*context);
  const DeviceBuffer first_stop(*context, bytes, "a copy");
  std::fill_n(host.host<int8_t>(), bytes, 2);
  std::thread([&] {
    copies.copy_to_device(first_stop.device(), host.host(), bytes);
    copies.copy_on_device(vector.device(), first_stop.device(), bytes);
    copies.record(copied);
  }).join();
  stream.wait(copied);
  launch(vector.device<int8_t>());
  CHECK(result() == 4 * bytes);
  CHECK(copied.query());
  CHECK(stream.query());
}

TEST_CASE_FIXTURE(SumOfSquares, "a graph runs only when replayed, on the memory's content at that time") {
  const int8_t* input = vector.device<int8_t>();
  const Graph graph(stream, [&] {
    for (int i = 0; i < 3; ++i) launch(input, {.grid = 4, .block = 256, .overlap_previous = true});
  });
  input = nullptr;
  CHECK(result() == 0);
  for (const uint8_t value : {1, 2}) {
    stream.memset(vector.device(), value, bytes);
    graph.replay(stream);
  }
  CHECK(result() == 3 * (1 + 4) * bytes);
}

TEST_CASE_FIXTURE(SumOfSquares, "a graph may fork to another stream only if it joins again") {
  Stream side(*context);
  Event forked(*context);
  Event filled(*context);
  const auto fork = [&] {
    stream.record(forked);
    side.wait(forked);
    side.memset(vector.device(), 5, bytes);
    side.record(filled);
  };
  const Graph graph(stream, [&] {
    fork();
    stream.wait(filled);
    launch(vector.device<int8_t>());
  });
  graph.replay(stream);
  CHECK(result() == 25 * bytes);
  CHECK(driver_code_of([&] { const Graph unjoined(stream, fork); }) == code::stream_capture_unjoined);
}

TEST_CASE_FIXTURE(SumOfSquares, "a failed capture leaves the stream usable") {
  CHECK(driver_code_of([&] { const Graph graph(stream, [&] { stream.synchronize(); }); }) ==
        code::stream_capture_unsupported);
  CHECK(driver_code_of([&] { const Graph graph(stream, [&] { const DeviceBuffer late(*context, 4, "late"); }); }) ==
        code::stream_capture_unsupported);
  CHECK(result() == 0);
}

TEST_CASE_FIXTURE(SumOfSquares, "a launch may use all the shared memory, and one past a limit names its kernel") {
  const size_t limit = context->kernels().probe_dot.max_shared_bytes;
  stream.memset(vector.device(), 1, bytes);
  for (const LaunchShape& shape :
       {LaunchShape{4, 256, limit + 1}, LaunchShape{1, {64, 32}}, LaunchShape{0, 32}, LaunchShape{{1, 65536}, 32}}) {
    CHECK(contains(test::error_of([&] { launch(vector.device<int8_t>(), shape); }), "launching probe_dot"));
  }
  launch(vector.device<int8_t>(), {4, 256, limit});
  CHECK(result() == bytes);
}

TEST_CASE_FIXTURE(SumOfSquares, "only events with timing give a duration") {
  Event start(*context, Event::Timing::on);
  Event end(*context, Event::Timing::on);
  Event untimed(*context);
  stream.record(start);
  stream.copy_to_device(vector.device(), host.host(), bytes);
  stream.record(untimed);
  stream.record(end);
  end.synchronize();
  CHECK(end.seconds_since(start) > 0);
  CHECK(driver_code_of([&] { untimed.seconds_since(start); }) == code::invalid_handle);
}

TEST_CASE_FIXTURE(SumOfSquares, "a missing kernel is named") {
  CHECK(contains(test::error_of([&] { context->find_kernel("absent"); }), "loading the kernel absent"));
}

}  // namespace
}  // namespace hotrow::gpu

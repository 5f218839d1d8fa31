#include <doctest/doctest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "gpu/driver/driver.h"
#include "gpu/driver/memory.h"
#include "gpu/driver/stream.h"
#include "runtime/base/units.h"
#include "tests/standin/fixture.h"
#include "tests/standin/test_kernels.h"

namespace hotrow::gpu {
namespace {

using doctest::Approx;
using standin::control;
using test::driver_code_of;
using Words = std::vector<uint32_t>;

constexpr uint32_t poison = 0xffffffff;

struct Bench {
  static constexpr uint32_t words = 1000;  // ends short of the allocation's guard page
  std::unique_ptr<Context> context;
  DeviceBuffer input_buffer{*context, 4 * size_t{words}, "input"};
  DeviceBuffer output_buffer{*context, 4 * size_t{words}, "output"};
  Stream stream{*context};
  uint32_t* input = input_buffer.device<uint32_t>();
  uint32_t* output = output_buffer.device<uint32_t>();

  explicit Bench(const standin::Settings& settings = {}) : context(test::open_gpu(settings)) {}
  void launch(const char* name, const LaunchShape& shape, TestArgs args) {
    stream.launch(Kernel<TestArgs>{context->find_kernel(name)}, shape, args);
  }
  int code_of(const char* name, const LaunchShape& shape, TestArgs args) {
    launch(name, shape, args);
    return driver_code_of([&] { stream.synchronize(); });
  }
  Words read_output(size_t count) {
    Words result(count);
    stream.copy_to_host(result.data(), output, 4 * count);
    return result;
  }
};

template <class Predicate>
int count_seeds(Predicate holds) {
  int count = 0;
  for (uint64_t seed = 1; seed <= 32; ++seed) {
    Bench bench({.seed = seed});
    count += holds(bench);
  }
  return count;
}

TEST_SUITE("standin") {
  TEST_CASE("a read that does not wait for another stream's write goes wrong") {
    const auto stale_reads = [](bool wait) {
      return count_seeds([&](Bench& bench) {
        Stream writer(*bench.context);
        Event written(*bench.context);
        writer.memset(bench.input, 0, 4);
        writer.record(written);
        if (wait) bench.stream.wait(written);
        bench.launch("copy_words", {1, 32}, {bench.input, bench.output, 1});
        return bench.read_output(1)[0] != 0;
      });
    };
    CHECK(stale_reads(false) >= 16);
    CHECK(stale_reads(true) == 0);
  }

  TEST_CASE("a write that does not wait for another stream's read goes wrong") {
    CHECK(count_seeds([](Bench& bench) {
            bench.launch("copy_words", {1, 32}, {bench.input, bench.output, 1});
            Stream(*bench.context).memset(bench.input, 0, 4);
            return bench.read_output(1)[0] == 0;
          }) > 0);
  }

  TEST_CASE_FIXTURE(Bench, "a pinned buffer is read late, and only pageable copies are counted") {
    const PinnedBuffer staging(*context, 4, "staging");
    *staging.host<uint32_t>() = 1;
    stream.copy_to_device(output, staging.host(), 4);
    *staging.host<uint32_t>() = 2;
    CHECK(read_output(2) == Words{2, poison});
    CHECK(control().counters().pageable_copies == 1);
  }

  TEST_CASE_FIXTURE(Bench, "a misaligned access is caught") {
    SUBCASE("in a plain load") { CHECK(code_of("copy_vector", {}, {input + 2, output}) == code::misaligned_address); }
    SUBCASE("in a store") { CHECK(code_of("copy_vector", {}, {input, output + 1}) == code::misaligned_address); }
    SUBCASE("in __ldg") {
      CHECK(code_of("copy_words", {}, {input_buffer.device<uint32_t>(2), output, 1}) == code::misaligned_address);
    }
  }

  TEST_CASE_FIXTURE(Bench, "an access out of bounds is caught") {
    stream.memset(input, 0, input_buffer.size());
    REQUIRE(code_of("copy_words", {4, 256}, {input, output, words}) == code::success);
    const uint32_t pageable = 0;
    TestArgs args{input, output, 1};
    SUBCASE("a write just past the end") { args.output += words; }
    SUBCASE("a write just before the start") { args.output -= 1; }
    SUBCASE("a write far past the end") { args.output += 2 * words; }
    SUBCASE("a load just past the end") { args.input += words; }
    SUBCASE("a load of pageable memory") { args.input = &pageable; }
    SUBCASE("a write to freed memory") { output_buffer = {}; }
    CHECK(code_of("copy_words", {}, args) == code::illegal_address);
  }

  TEST_CASE_FIXTURE(Bench, "an overrun of shared memory or of a copy is caught") {
    CHECK(driver_code_of([&] { stream.copy_on_device(output + 1, input, input_buffer.size()); }) ==
          code::invalid_value);
    CHECK(code_of("reverse_in_shared", {1, 64, 128}, {nullptr, output, 1}) == code::illegal_address);
  }

  TEST_CASE_FIXTURE(Bench, "the host cannot read device memory") {
    // A system call reports the fault that a plain load would die of.
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    read_output(1);
    CHECK(write(ends[1], output, 4) == -1);
    close(ends[0]);
    close(ends[1]);
  }

  TEST_CASE_FIXTURE(Bench, "a thread without the context is refused, as is an empty allocation") {
    const Driver& driver = context->bind();
    cuda::Address address = 0;
    int result = 0;
    std::thread([&] { result = driver.cuMemAlloc(&address, 4); }).join();
    CHECK(result == code::invalid_context);
    CHECK(driver.cuMemAlloc(&address, 0) == code::invalid_value);
  }

  TEST_CASE("a fault is sticky, and everything is still freed") {
    {
      Bench bench;
      const Event event(*bench.context);
      const PinnedBuffer pinned(*bench.context, 4, "staging");
      const Graph graph(bench.stream, [&] { bench.launch("copy_words", {}, {bench.input, nullptr, 1}); });
      graph.replay(bench.stream);
      CHECK(control().counters().live_handles == 8);
      CHECK(driver_code_of([&] { bench.stream.synchronize(); }) == code::illegal_address);
      CHECK(driver_code_of([&] { bench.context->free_bytes(); }) == code::illegal_address);
    }
    CHECK(control().counters().live_handles == 0);
    CHECK(control().counters().device_bytes == 0);
  }

  TEST_CASE_FIXTURE(Bench, "a missing barrier shows as poison, and a split one as a timeout") {
    launch("reverse_in_shared", {1, 1000, 4000}, {nullptr, output, 1});
    Words expected(1000);
    std::iota(expected.rbegin(), expected.rend(), 0);
    CHECK(read_output(1000) == expected);
    launch("reverse_in_shared", {1, 1000, 4000}, {nullptr, output, 0});
    const Words raced = read_output(1000);
    CHECK(std::count(raced.begin(), raced.end(), poison) == 500);
    CHECK(code_of("split_barrier", {1, 32}, {}) == code::launch_timeout);
  }

  TEST_CASE_FIXTURE(Bench, "every block finds static shared memory poisoned") {
    stream.memset(output, 0, 16);
    launch("read_unwritten_shared", {4, 1}, {nullptr, output});
    CHECK(read_output(4) == Words(4, poison));
  }

  TEST_CASE("blocks run in an order that the seed fixes") {
    const auto order = [](uint64_t seed) {
      Bench bench({.seed = seed});
      bench.stream.memset(bench.output, 0, 4);
      bench.launch("note_block_order", {20, 1}, {nullptr, bench.output});
      return bench.read_output(21);
    };
    CHECK(order(1) == order(1));
    CHECK(order(1) != order(2));
  }

  TEST_CASE_FIXTURE(Bench, "warp operations respect widths, masks and finished lanes") {
    launch("warp_operations", {1, 64}, {nullptr, output});
    Words expected;
    for (uint32_t id = 0; id < 64; ++id) {
      expected.insert(expected.end(), {id / 8 * 8 + 3, id % 16 < 14 ? id + 2 : id, id % 32 >= 5 ? id - 5 : id,
                                       id ^ (id % 32 < 16 ? 1 : 2), 22, id % 32 < 24 ? 0x555555 : poison});
    }
    CHECK(read_output(expected.size()) == expected);
  }

  TEST_CASE_FIXTURE(Bench, "byte and half arithmetic follow PTX") {
    launch("arithmetic", {}, {nullptr, output});
    CHECK(read_output(9) == Words{0xff008307, 0x83018307, static_cast<uint32_t>(10 + 12 + 6 - 2 - 128 * 127),
                                  10 + 12 + 6 + 510 + 128 * 127, 0x3c003c02, 0x0002fc00, 0xc0200000, 2, 0});
  }

  TEST_CASE("a launch overlaps the previous one only from sm_90") {
    const auto overlaps = [](const standin::Settings& settings) {
      Bench bench(settings);
      bench.launch("copy_words", {.overlap_previous = true}, {});
      return control().counters().overlapped_launches;
    };
    CHECK(overlaps({.sm = 89}) == 0);
    CHECK(overlaps({.sm = 90}) == 1);
  }

  TEST_CASE("a huge card takes no RAM until it is written") {
    const auto peak_resident_bytes = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss * KiB;
    };
    const size_t before = peak_resident_bytes();
    const auto context = test::open_gpu({.vram_mib = 16384});
    const DeviceBuffer weights(*context, 16 * GiB, "weights");
    CHECK(control().counters().peak_device_bytes == 16 * GiB);
    CHECK(peak_resident_bytes() - before < 64 * MiB);
    CHECK(driver_code_of([&] { const DeviceBuffer more(*context, 1, "more"); }) == code::out_of_memory);
  }

  // Reading a Bench's input takes 1 s from device memory and 4 s over the bus.
  const standin::Settings slow_card{
      .vram_gb_s = 4e-6, .pcie_gb_s = 1e-6, .call_us = 0, .latency_us = 0, .kernel_us = 0};

  TEST_CASE("a kernel takes as long as its reads, and the CPU's work overlaps it") {
    Bench bench(slow_card);
    const PinnedBuffer host(*bench.context, bench.input_buffer.size(), "input");
    const auto seconds = [&](const uint32_t* input, double cpu_seconds) {
      const double start = control().now();
      bench.launch("copy_words", {4, 256}, {input, bench.output, Bench::words});
      control().advance_host(cpu_seconds);
      CHECK(bench.stream.query() == (cpu_seconds > 1));
      bench.stream.synchronize();
      return control().now() - start;
    };
    CHECK(seconds(bench.input, 0.5) == Approx(1));
    CHECK(seconds(bench.input, 3) == Approx(3));
    CHECK(seconds(host.device<uint32_t>(), 0) == Approx(4));
  }

  TEST_CASE("copies share the bus only with copies in the same direction") {
    Bench bench(slow_card);
    const PinnedBuffer host(*bench.context, bench.input_buffer.size(), "staging");
    Stream second(*bench.context);
    Stream third(*bench.context);
    const double start = control().now();
    bench.stream.copy_to_device(bench.input, host.host(), host.size());
    second.copy_to_device(bench.input, host.host(), host.size());
    third.copy_to_host(host.host(), bench.output, host.size());
    third.synchronize();
    CHECK(control().now() - start == Approx(4));
    second.synchronize();
    CHECK(control().now() - start == Approx(8));
  }
}

}  // namespace
}  // namespace hotrow::gpu

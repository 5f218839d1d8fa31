#include "cpu/team.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <barrier>
#include <vector>

#include "runtime/base/error.h"
#include "tests/support/helpers.h"

namespace hotrow::test {

TEST_CASE("a team runs each task once, and finishes one job before the next") {
  for (const size_t threads : {1, 2, 3, 5}) {
    CAPTURE(threads);
    cpu::Team team(cpu::scalar_kernels, threads);
    std::atomic<size_t> faults = 0;
    const auto jobs = [&] {
      for (size_t count = 0; count < 40; ++count) {
        std::vector<int> runs(count);
        team.run(count, [&](size_t task, size_t thread) {
          ++runs[task];
          if (thread >= threads) ++faults;
        });
        faults += count - std::ranges::count(runs, 1);
      }
    };
    jobs();
    team.stand_by(jobs);
    team.stand_by([&] { team.stand_by(jobs); });
    CHECK(faults.load() == 0);
  }
}

TEST_CASE("tasks that run at the same time have different thread numbers") {
  cpu::Team team(cpu::scalar_kernels, 3);
  std::barrier all_started(3);
  std::vector<size_t> threads(3);
  team.run(3, [&](size_t task, size_t thread) {
    threads[task] = thread;
    all_started.arrive_and_wait();
  });
  std::sort(threads.begin(), threads.end());
  CHECK(threads == std::vector<size_t>{0, 1, 2});
}

TEST_CASE("an error in the lead reaches the caller and leaves the team usable") {
  cpu::Team team(cpu::scalar_kernels, 2);
  CHECK(error_of([&] { team.stand_by([] { throw Error("problem", "fix"); }); }) == "problem; fix");
  std::atomic<size_t> runs = 0;
  team.run(10, [&](size_t, size_t) { ++runs; });
  CHECK(runs.load() == 10);
}

}  // namespace hotrow::test

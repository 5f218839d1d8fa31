#include "tests/standin/executor.h"

#include <algorithm>
#include <bit>
#include <boost/context/detail/fcontext.hpp>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "gpu/driver/codes.h"
#include "runtime/base/units.h"
#include "tests/standin/memory.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// From the linker: the kernels' __shared__ variables, and the start of this library's image.
extern "C" __attribute__((visibility("hidden"))) unsigned char standin_shared_begin[], standin_shared_end[],
    __ehdr_start[];

namespace hotrow::standin {

Outcome outcome;
std::byte* dynamic_shared_memory;
unsigned current_lane;
int current_sm;

namespace {

namespace code = gpu::code;
namespace context = boost::context::detail;

constexpr unsigned lanes = 32;
constexpr unsigned max_threads = 1024;
constexpr size_t least_sampled_blocks = 32;
constexpr size_t stack_bytes = 128 * KiB;
constexpr size_t dynamic_shared_limit = 256 * KiB;

struct Warp {
  uint32_t live;                     // not finished
  uint32_t ready;                    // running or able to
  uint32_t waiting;                  // in warp_exchange
  context::fcontext_t fiber[lanes];  // null until the lane starts
  uint32_t mask[lanes];
  uint8_t source[lanes];
  uint64_t given[lanes];
  uint64_t received[lanes];
  uint3 index[lanes];
};

// The driver's lock lets only one kernel run at a time.
const Launch* running;
thread_local bool in_kernel;
context::fcontext_t host;
Warp warps[max_threads / lanes];
unsigned warp_count;
uint8_t warp_order[max_threads / lanes];
unsigned warp_position;  // in warp_order
Warp* warp;
unsigned first_lane;
unsigned barrier_votes, barrier_result;
std::byte* stacks[max_threads];
unsigned stacks_used;

// A fiber cannot save itself: whoever it jumps to receives its context, and the place to store it.
void store_previous(context::transfer_t from) {
  if (from.data != nullptr) *static_cast<context::fcontext_t*>(from.data) = from.fctx;
}

[[noreturn]] void leave_for(context::fcontext_t target) {
  context::jump_fcontext(target, nullptr);
  __builtin_unreachable();
}

// Finds a warp that can run, and opens the block's barrier if none can. False once all threads have finished.
bool select_warp() {
  for (; warp_position < warp_count; ++warp_position) {
    warp = &warps[warp_order[warp_position]];
    if (warp->ready != 0) return true;
    if (warp->waiting != 0) fault(code::launch_timeout, "deadlock: lanes wait for others that never join them");
  }
  bool any_live = false;
  for (Warp& each : std::span(warps, warp_count)) {
    each.ready = each.live;
    any_live |= each.live != 0;
  }
  barrier_result = barrier_votes;
  barrier_votes = 0;
  warp_position = 0;
  return any_live && select_warp();
}

inline bool select_thread() {
  if (warp->ready == 0 && !select_warp()) return false;
  current_lane = (std::countr_zero(std::rotr(warp->ready, static_cast<int>(first_lane))) + first_lane) % lanes;
  threadIdx = warp->index[current_lane];
  return true;
}

void complete_exchange_if_all_wait(uint32_t mask) {
  const uint32_t members = mask & warp->live;
  if ((warp->waiting & members) != members) return;
  uint32_t ballot = 0;
  if (warp->source[std::countr_zero(members)] == ballot_source) {
    for (unsigned lane = 0; lane < lanes; ++lane) ballot |= uint32_t{warp->given[lane] != 0} << lane;
  }
  for (uint32_t left = members; left != 0; left &= left - 1) {
    const int lane = std::countr_zero(left);
    if ((warp->mask[lane] & warp->live) != members) return;  // it waits in another exchange, which must end first
    const unsigned source = warp->source[lane];
    if (source == ballot_source) {
      warp->received[lane] = ballot & members;
    } else {
      warp->received[lane] = (members >> source & 1) != 0 ? warp->given[source] : ~uint64_t{0};
    }
  }
  warp->waiting &= ~members;
  warp->ready |= members;
}

// Threads that start when another has finished take over its stack, so a kernel without barriers never switches.
void fiber_main(context::transfer_t from) {
  store_previous(from);
  for (;;) {
    running->kernel->run_thread(running->arguments.data());
    warp->live &= ~(1U << current_lane);
    warp->ready &= warp->live;
    for (uint32_t left = warp->waiting; left != 0; left &= (left - 1) & warp->waiting) {
      complete_exchange_if_all_wait(warp->mask[std::countr_zero(left)]);
    }
    if (!select_thread()) leave_for(host);
    if (warp->fiber[current_lane] != nullptr) leave_for(warp->fiber[current_lane]);
  }
}

context::fcontext_t new_fiber() {
  std::byte*& stack = stacks[stacks_used];
  if (stack == nullptr) stack = map_guarded(stack_bytes);
  const size_t stagger = stacks_used++ % lanes * 384;  // or all the stacks' tops would share a few cache sets
  return context::make_fcontext(stack + stack_bytes - stagger, stack_bytes - stagger, fiber_main);
}

// Returns when the current thread is ready again and its turn has come.
inline void run_others() {
  context::fcontext_t* self = &warp->fiber[current_lane];
  select_thread();
  context::fcontext_t* next = &warp->fiber[current_lane];
  if (next != self) store_previous(context::jump_fcontext(*next != nullptr ? *next : new_fiber(), self));
}

void run_block(unsigned threads, std::mt19937_64& random) {
  for (unsigned i = 0; i < warp_count; ++i) {
    warps[i].live = warps[i].ready = ~0U >> (lanes - std::min(lanes, threads - i * lanes));
    warps[i].waiting = 0;
    std::fill_n(warps[i].fiber, lanes, nullptr);
    warp_order[i] = i;
  }
  std::shuffle(warp_order, warp_order + warp_count, random);
  first_lane = random() % lanes;
  warp_position = stacks_used = barrier_votes = 0;
  warp = &warps[warp_order[0]];
  select_thread();
  context::jump_fcontext(new_fiber(), &host);
}

uint3 unflatten(uint64_t index, uint3 extent) {
  return {static_cast<unsigned>(index % extent.x), static_cast<unsigned>(index / extent.x % extent.y),
          static_cast<unsigned>(index / extent.x / extent.y)};
}

// Poisoning every kernel's __shared__ variables for each block would be slow, so blocks after the first poison only
// the stretch that the first one wrote.
std::span<unsigned char> written_part(std::span<unsigned char> shared) {
  constexpr size_t step = 256;  // the linker script pads to this
  static const std::vector<unsigned char> clean(step, poison);
  const auto is_clean = [](const unsigned char* at) { return std::memcmp(at, clean.data(), step) == 0; };
  while (!shared.empty() && is_clean(shared.data())) shared = shared.subspan(step);
  while (!shared.empty() && is_clean(shared.last(step).data())) shared = shared.first(shared.size() - step);
  return shared;
}

// Turns a kernel's segmentation fault into a driver error. Installed for each launch, as test frameworks and
// sanitizers set handlers of their own.
class FaultTrap {
 public:
  FaultTrap() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler never returns, so the signal must not stay blocked
    sigaction(SIGSEGV, &action, &previous_);
    in_kernel = true;
  }
  FaultTrap(const FaultTrap&) = delete;
  ~FaultTrap() {
    in_kernel = false;
    sigaction(SIGSEGV, &previous_, nullptr);
  }

 private:
  static void on_signal(int /*signal*/, siginfo_t* info, void* /*context*/) {
    if (in_kernel) fault(code::illegal_address, "access outside every allocation", info->si_addr);
    sigaction(SIGSEGV, &previous_, nullptr);  // another thread's crash: it repeats and reaches the usual handler
  }
  static inline struct sigaction previous_;
};

}  // namespace

Outcome run_kernel(const Launch& launch, const Settings& settings, uint64_t sampling, std::mt19937_64& random) {
  current_sm = launch.sm;
  static std::byte* const dynamic_shared_end = map_guarded(dynamic_shared_limit) + dynamic_shared_limit;
  running = &launch;
  outcome = {};
  gridDim = launch.grid;
  blockDim = launch.block;
  dynamic_shared_memory = dynamic_shared_end - round_up(launch.shared_bytes, 16);
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
  warp_count = divide_up(threads, lanes);
  for (unsigned i = 0; i < threads; ++i) warps[i / lanes].index[i % lanes] = unflatten(i, blockDim);

  std::vector<uint64_t> blocks(uint64_t{gridDim.x} * gridDim.y * gridDim.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);

  std::vector<Tally> tallies(std::min(blocks.size(), std::max(least_sampled_blocks, blocks.size() / sampling)));
  start_launch(settings);

  const FaultTrap trap;
  std::span<unsigned char> static_shared(standin_shared_begin, standin_shared_end);
  for (size_t i = 0; i < tallies.size() && outcome.code == code::success; ++i) {
    if (i == 1) static_shared = written_part(static_shared);
    std::memset(static_shared.data(), poison, static_shared.size());
    std::memset(dynamic_shared_memory, poison, launch.shared_bytes);
    blockIdx = unflatten(blocks[i], gridDim);
    start_block(threads);
    run_block(threads, random);
    tallies[i] = tally;
  }
  for (uint64_t& bytes : outcome.bytes_read) bytes = bytes * blocks.size() / tallies.size();
  outcome.cost = cost_of(launch.kernel->name, tallies, blocks.size(), settings);
  return outcome;
}

void fault(int code, const char* what, const void* address) {
  std::fprintf(stderr, "stand-in driver: %s, block (%u, %u, %u), thread (%u, %u, %u): %s", running->kernel->name,
               blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, what);
  if (address != nullptr) std::fprintf(stderr, " at %p", address);
  std::fputc('\n', stderr);
  outcome.code = code;
  leave_for(host);
}

void check_module_load(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (at < reinterpret_cast<uintptr_t>(__ehdr_start) || at >= reinterpret_cast<uintptr_t>(standin_shared_begin)) {
    fault(code::illegal_address, "load outside every allocation", address);
  }
}

unsigned block_barrier(bool vote) {
  barrier_votes += vote;
  warp->ready &= ~(1U << current_lane);
  run_others();
  return barrier_result;
}

uint64_t warp_exchange(unsigned mask, uint64_t value, unsigned source) {
  Warp& own = *warp;
  const unsigned lane = current_lane;
  if ((mask >> lane & 1) == 0) fault(code::illegal_instruction, "a warp operation's mask leaves out its caller");
  tally.instructions += 2;  // with the one that uses its result
  own.mask[lane] = mask;
  own.source[lane] = source;
  own.given[lane] = value;
  own.waiting |= 1U << lane;
  own.ready &= ~(1U << lane);
  if ((mask & own.live & ~own.waiting) == 0) complete_exchange_if_all_wait(mask);
  if ((own.ready >> lane & 1) == 0) run_others();
  return own.received[lane];
}

}  // namespace hotrow::standin

// What -fsanitize=alignment calls. Its first argument starts with the source location.
struct SourceLocation {
  const char* file;
  uint32_t line;
};
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* data, void* address) {
  const auto& where = *static_cast<const SourceLocation*>(data);
  char what[512];
  std::snprintf(what, sizeof what, "misaligned access in %s:%u", where.file, where.line);
  hotrow::standin::fault(hotrow::gpu::code::misaligned_address, what, address);
}

#include "runtime/base/buffer.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow {

#ifdef __SANITIZE_ADDRESS__  // the sanitizer guards only what malloc gave

void PageReleaser::operator()(void* pages) const { std::free(pages); }

Pages allocate_pages(size_t bytes) {
  void* pages = nullptr;
  if (posix_memalign(&pages, 4 * KiB, bytes) != 0) throw std::bad_alloc();
  const size_t whole_pages = bytes / (4 * KiB) * (4 * KiB);
  madvise(pages, whole_pages, MADV_DONTNEED);  // zeros them, and touches none
  std::memset(static_cast<char*>(pages) + whole_pages, 0, bytes - whole_pages);
  return Pages(pages, {bytes});
}

#else

void PageReleaser::operator()(void* pages) const { munmap(pages, bytes); }

Pages allocate_pages(size_t bytes) {
  if (bytes == 0) return {};
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    throw Error(fmt::format("cannot reserve {} of memory: {}", format_bytes(bytes), std::strerror(errno)),
                "lower -c, or free some memory");
  }
  return Pages(pages, {bytes});
}

#endif

void prefer_huge_pages(void* start, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = round_up(address, 2 * MiB);
  if (first < address + bytes) madvise(reinterpret_cast<void*>(first), address + bytes - first, MADV_HUGEPAGE);
}

}  // namespace hotrow

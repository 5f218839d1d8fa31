#include "runtime/base/mapped_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <mutex>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr size_t sample_count = 32;
constexpr size_t sample_bytes = 512;

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

Bytes from_page_start(Bytes mapped) {
  const size_t lead = reinterpret_cast<uintptr_t>(mapped.data()) % page_bytes();
  return {mapped.data() - lead, lead + mapped.size()};
}

void advise(Bytes pages, int advice) { madvise(const_cast<std::byte*>(pages.data()), pages.size(), advice); }

void advise_whole_pages(Bytes mapped, int advice) {
  const size_t page = page_bytes();
  const auto start = reinterpret_cast<uintptr_t>(mapped.data());
  const uintptr_t first = round_up(start, page), last = (start + mapped.size()) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

Error changed_error(const Path& path) {
  return {fmt::format("{} changed while it was in use", path.string()),
          "start again once it is complete; to replace a model that is in use, copy it to another name and `mv` that"};
}

}  // namespace

// Every mapping, for the handler of SIGBUS, which is installed only while there is one. The handler may take the
// mutex, since no thread reads a mapping while it holds it.
struct MappedFiles {
  std::mutex mutex;
  std::vector<MappedFile*> files;
  struct sigaction earlier {};

  static MappedFiles& all() {
    static auto* const instance = new MappedFiles;  // outlives static objects that hold a file
    return *instance;
  }

  void add(MappedFile* file) {
    const std::lock_guard lock(mutex);
    files.push_back(file);
    if (files.size() > 1 || is_installed()) return;
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier);
  }

  void remove(MappedFile* file) {
    const std::lock_guard lock(mutex);
    std::erase(files, file);
    if (files.empty() && is_installed()) sigaction(SIGBUS, &earlier, nullptr);
  }

  static bool is_installed() {
    struct sigaction current {};
    sigaction(SIGBUS, nullptr, &current);
    return current.sa_sigaction == on_bus_error;
  }

  bool replace_with_zeros(const void* address) {
    const std::lock_guard lock(mutex);
    for (MappedFile* file : files) {
      if (!file->contains(address)) continue;
      file->unreadable_ = true;
      return mmap(const_cast<std::byte*>(file->bytes_.data()), file->bytes_.size(), PROT_READ,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
    }
    return false;
  }

  static void on_bus_error(int signal, siginfo_t* info, void* context) {
    if (info->si_code > 0 && all().replace_with_zeros(info->si_addr)) return;
    const struct sigaction& next = all().earlier;
    if ((next.sa_flags & SA_SIGINFO) != 0) return next.sa_sigaction(signal, info, context);
    if (next.sa_handler != SIG_DFL && next.sa_handler != SIG_IGN) return next.sa_handler(signal);
    sigaction(SIGBUS, &next, nullptr);
    raise(SIGBUS);
  }
};

MappedFile::MappedFile(const Path& path) : file_(path, O_RDONLY), opened_(status()) {
  if (file_.size() == 0 || opened_.size == 0) return;  // size() refuses a folder
  const Error changed = changed_error(path);
  crash_message_ = fmt::format("error: {}\n  fix: {}\n", changed.what(), changed.fix());
  void* address = mmap(nullptr, opened_.size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  if (address == MAP_FAILED) throw_file_error("map", path, errno);
  madvise(address, opened_.size, MADV_HUGEPAGE);  // a hint: not every file system has huge pages
  bytes_ = {static_cast<const std::byte*>(address), opened_.size};
  MappedFiles::all().add(this);
}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  MappedFiles::all().remove(this);
  munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

// A file that cannot be examined any more, as after a network share has gone, counts as empty.
MappedFile::Status MappedFile::status() const {
  struct stat status {};
  fstat(file_.descriptor(), &status);
  const auto nanoseconds = [](timespec time) {
    return static_cast<int64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  };
  return {static_cast<uint64_t>(status.st_size), nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

bool MappedFile::was_written(const Status& now) const {
  return now.size != opened_.size || now.modified != opened_.modified;
}

uint64_t MappedFile::hash_of_samples() const {
  uint64_t hash = 0;
  for (size_t sample = 0; sample < sample_count; ++sample) {
    const auto offset = static_cast<off_t>(bytes_.size() / sample_count * sample);
    std::array<std::byte, sample_bytes> copy{};  // read, not mapped, so that no huge page comes with it
    if (pread(file_.descriptor(), copy.data(), copy.size(), offset) < 0) return 0;
    hash = hash_bytes(copy, hash);
  }
  return hash;
}

bool MappedFile::contains(const void* address) const {
  return std::less_equal<const void*>()(bytes_.data(), address) &&
         std::less<const void*>()(address, bytes_.data() + bytes_.size());
}

void MappedFile::require_unchanged() const {
  const Status now = status();
  if (was_written(now)) throw changed_error(path());
  // `cp -p` can keep the size and the time. It moves the inode's time, but so does chmod, so the content decides.
  if (!samples_ || now.changed != checked_at_change_) {
    const uint64_t samples = hash_of_samples();
    if (samples != samples_.value_or(samples)) throw changed_error(path());
    samples_ = samples;
    checked_at_change_ = now.changed;
  }
  if (unreadable_) {
    throw Error(fmt::format("{} was cut short or could not be read while it was in use", path().string()),
                "check the file and its disk, and start again");
  }
}

const char* MappedFile::explain_crash() {
  MappedFiles& mapped = MappedFiles::all();
  const std::unique_lock lock(mapped.mutex, std::try_to_lock);
  if (!lock) return nullptr;
  for (const MappedFile* file : mapped.files) {
    if (file->unreadable_ || file->was_written(file->status())) return file->crash_message_.c_str();
  }
  return nullptr;
}

void MappedFile::surrender(Bytes part) const {
  if (!contains(part.data())) return;
  advise_whole_pages(part, MADV_COLD);
  release_pages(part);
}

void MappedFile::avoid_huge_pages() const { advise(bytes_, MADV_NOHUGEPAGE); }

void release_pages(Bytes mapped) { advise_whole_pages(mapped, MADV_DONTNEED); }

void expect_scattered_reads(Bytes mapped) {
  advise_whole_pages(mapped, MADV_NOHUGEPAGE);
  advise_whole_pages(mapped, MADV_RANDOM);
}

void request_pages(Bytes mapped) {
  constexpr size_t most_bytes = 128 * KiB;  // Linux cuts a longer request to the disk's read-ahead, by default this
  const Bytes pages = from_page_start(mapped);
  for (size_t first = 0; first < pages.size(); first += most_bytes) {
    advise(pages.subspan(first, std::min(most_bytes, pages.size() - first)), MADV_WILLNEED);
  }
}

void map_pages(Bytes mapped) { advise(from_page_start(mapped), MADV_POPULATE_READ); }

bool are_pages_cached(Bytes mapped) {
  std::array<unsigned char, 1024> flags;
  for (Bytes left = from_page_start(mapped); !left.empty();) {
    const size_t size = std::min(left.size(), flags.size() * page_bytes());
    if (mincore(const_cast<std::byte*>(left.data()), size, flags.data()) != 0) return false;
    const auto is_cached = [](unsigned char flag) { return (flag & 1) != 0; };
    if (!std::ranges::all_of(std::span(flags).first(divide_up(size, page_bytes())), is_cached)) return false;
    left = left.subspan(size);
  }
  return true;
}

}  // namespace hotrow

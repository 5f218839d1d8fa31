#pragma once

#include <atomic>
#include <optional>

#include "runtime/base/file.h"

namespace hotrow {

// A whole file, mapped read-only. It may be deleted, renamed or replaced by another meanwhile, but a write to it shows
// in the mapping. If it is cut short, the mapping reads as zeros rather than raising SIGBUS. So call
// require_unchanged() before anything that was computed from it is shown or kept.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  const Path& path() const { return file_.path(); }
  Bytes bytes() const { return bytes_; }
  // Releases the pages of `part`, if it is of this file, and makes them the first that the page cache gives up.
  void surrender(Bytes part) const;

  // For a file that will not fit in memory: a fault would read a whole huge page, for bytes that may need far less.
  void avoid_huge_pages() const;

  // Throws an Error if the file has been written to, or could not be read. It costs one system call.
  void require_unchanged() const;

  // The Error of any mapped file that has changed, as text for stderr; or null. For the handler of a crash, since
  // weights that are overwritten in mid-token can hold wild indices.
  static const char* explain_crash();

 private:
  struct Status {
    uint64_t size;
    int64_t modified;  // nanoseconds
    int64_t changed;   // the same, of the inode
  };
  friend struct MappedFiles;

  Status status() const;
  bool was_written(const Status& now) const;
  uint64_t hash_of_samples() const;
  bool contains(const void* address) const;

  File file_;
  Status opened_;
  Bytes bytes_;
  std::string crash_message_;
  std::atomic<bool> unreadable_ = false;
  mutable int64_t checked_at_change_ = 0;
  mutable std::optional<uint64_t> samples_;
};

// Drops the whole pages inside part of a MappedFile from this process. They are read again if touched.
void release_pages(Bytes mapped);
// For part of a MappedFile whose rows are read at random: a fault then reads one page, and none around it.
void expect_scattered_reads(Bytes mapped);
// Starts to read the pages that hold `mapped` from disk, and does not wait for them.
void request_pages(Bytes mapped);
// Waits for those pages and maps them all at once, which saves a fault for every few.
void map_pages(Bytes mapped);
// Whether they can be read without the disk.
bool are_pages_cached(Bytes mapped);

}  // namespace hotrow

#pragma once

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/base/buffer.h"
#include "runtime/base/file.h"
#include "runtime/base/function_ref.h"
#include "runtime/base/mapped_file.h"

// The envelope of a .hotrow file: named, checksummed sections of bytes (docs/format.md).
namespace hotrow {

constexpr uint32_t container_version = 3, oldest_container_version = 2;

struct SectionEntry {
  char name[40] = {};  // padded with NULs
  uint64_t offset = 0;
  uint64_t size = 0;
  uint64_t checksum = 0;
};

class Container {
 public:
  // Checks the version, the size and the index, but not the sections' checksums.
  explicit Container(const Path& path);

  // Reads every section that is not yet known to be sound, on `threads` threads, and throws if one is damaged. With
  // `keep_pages` off, what was read is released again. Copies share what is known.
  void verify(size_t threads, bool keep_pages) const;
  void verify_except(FunctionRef<bool(std::string_view name)> is_left, size_t threads, bool keep_pages) const;
  bool is_verified() const { return known_->unchecked == 0; }
  // Of the section that holds `part`, which is read the first time only. Threads may call them at once.
  bool is_sound(Bytes part) const { return is_sound(section_holding(part)); }
  void require_sound(Bytes part) const;

  uint64_t version() const { return version_; }
  const std::shared_ptr<const MappedFile>& file() const { return file_; }
  const std::map<std::string, Bytes, std::less<>>& sections() const { return sections_; }
  Bytes section(std::string_view name) const;

  // A section that holds exactly `count` values.
  template <class T>
  std::span<const T> array(std::string_view name, size_t count) const {
    const Bytes bytes = section(name);
    require(bytes.size() == count * sizeof(T), name);
    return {reinterpret_cast<const T*>(bytes.data()), count};
  }

  // Throws an Error that calls `part` damaged, unless `sound`.
  void require(bool sound, std::string_view part) const;

 private:
  struct Known {
    explicit Known(size_t sections) : sound(sections), unchecked(sections) {}
    std::vector<std::atomic<bool>> sound;  // as the index lists them
    std::atomic<size_t> unchecked;
  };

  size_t section_holding(Bytes part) const;
  bool is_sound(size_t section) const;

  std::shared_ptr<const MappedFile> file_;
  uint64_t version_ = 0;
  std::shared_ptr<Known> known_;
  std::span<const SectionEntry> index_;
  std::map<std::string, Bytes, std::less<>> sections_;
};

// `target` appears only in finish().
class ContainerWriter {
 public:
  explicit ContainerWriter(const Path& target);

  void add(std::string_view name, Bytes content);
  template <class T>
  void add_value(std::string_view name, const T& value) {
    add(name, std::as_bytes(std::span(&value, 1)));
  }
  void finish();

  // What a section of `size` bytes adds to a file.
  static uint64_t stored_size(uint64_t size);

 private:
  void append(Bytes bytes);
  void align();
  void flush();

  PendingFile file_;
  Buffer<std::byte> pending_;
  uint64_t size_ = 0;
  std::vector<SectionEntry> index_;
};

}  // namespace hotrow

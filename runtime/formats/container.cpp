#include "runtime/formats/container.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr std::string_view magic = "HOTROW\r\n";
constexpr size_t section_alignment = 64;
// Whole, aligned huge pages at a time, so that the page cache can hold the file in huge pages.
constexpr size_t write_size = 8 * MiB;
constexpr auto pack_again = "copy the file again, or make it again with `hotrow pack`";

struct Preamble {
  char magic[8] = {};
  uint64_t version = 0;
  uint64_t file_size = 0;
  uint64_t sections = 0;  // the index is this many entries, and ends the file
  uint64_t index_checksum = 0;
};
static_assert(sizeof(Preamble) == 40 && sizeof(SectionEntry) == 64);

std::string name_in(const SectionEntry& entry) { return {entry.name, strnlen(entry.name, sizeof entry.name)}; }

Preamble read_preamble(const MappedFile& file) {
  const Bytes bytes = file.bytes();
  const std::string name = file.path();
  refuse_lfs_pointer(bytes, name);
  if (bytes.empty()) throw Error(fmt::format("{} is empty", name), "download or copy the file again");
  if (!text_of(bytes).starts_with(magic)) {
    throw Error(fmt::format("{} is neither a GGUF file nor a .hotrow file", name),
                "give one of those, a Hugging Face model folder or a Hub name");
  }
  Preamble preamble{.version = container_version, .file_size = sizeof(Preamble)};
  if (bytes.size() >= sizeof preamble) std::memcpy(&preamble, bytes.data(), sizeof preamble);
  if (preamble.version < oldest_container_version || preamble.version > container_version) {
    throw Error(fmt::format("{} has format version {}, and this hotrow reads versions {} to {}", name, preamble.version,
                            oldest_container_version, container_version),
                "upgrade hotrow, or pack the model again with this one");
  }
  if (bytes.size() != preamble.file_size) {
    throw Error(
        fmt::format("{} is {}: it has {} bytes and should have {}", name,
                    bytes.size() < preamble.file_size ? "truncated" : "too long", bytes.size(), preamble.file_size),
        pack_again);
  }
  return preamble;
}

}  // namespace

Container::Container(const Path& path) : file_(std::make_shared<MappedFile>(path)) {
  const Preamble preamble = read_preamble(*file_);
  version_ = preamble.version;
  const Bytes bytes = file_->bytes();
  require(bytes.size() % section_alignment == 0 && preamble.sections < bytes.size() / sizeof(SectionEntry),
          "the index");
  const Bytes index = bytes.last(preamble.sections * sizeof(SectionEntry));
  require(hash_bytes(index) == preamble.index_checksum, "the index");
  index_ = {reinterpret_cast<const SectionEntry*>(index.data()), preamble.sections};
  known_ = std::make_shared<Known>(index_.size());
  uint64_t end = 0;
  for (const SectionEntry& entry : index_) {
    require(entry.offset % section_alignment == 0 && entry.offset >= end && entry.offset <= bytes.size() &&
                entry.size <= bytes.size() - entry.offset,
            "the index");
    end = entry.offset + entry.size;
    sections_[name_in(entry)] = bytes.subspan(entry.offset, entry.size);
  }
}

size_t Container::section_holding(Bytes part) const {
  const auto offset = static_cast<uint64_t>(part.data() - file_->bytes().data());
  return std::ranges::upper_bound(index_, offset, {}, &SectionEntry::offset) - index_.begin() - 1;
}

bool Container::is_sound(size_t section) const {
  if (known_->sound[section]) return true;
  const SectionEntry& entry = index_[section];
  if (hash_bytes(file_->bytes().subspan(entry.offset, entry.size)) != entry.checksum) return false;
  if (!known_->sound[section].exchange(true)) --known_->unchecked;
  return true;
}

void Container::require_sound(Bytes part) const { require(is_sound(part), name_in(index_[section_holding(part)])); }

void Container::verify(size_t threads, bool keep_pages) const {
  verify_except([](std::string_view /*name*/) { return false; }, threads, keep_pages);
}

void Container::verify_except(FunctionRef<bool(std::string_view name)> is_left, size_t threads, bool keep_pages) const {
  size_t first_damaged = index_.size();
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(min : first_damaged)
  for (size_t i = 0; i < index_.size(); ++i) {
    if (is_left(name_in(index_[i]))) continue;
    if (!is_sound(i)) first_damaged = std::min(first_damaged, i);
    if (!keep_pages) release_pages(file_->bytes().subspan(index_[i].offset, index_[i].size));
  }
  if (!keep_pages) release_pages(file_->bytes());
  if (first_damaged < index_.size()) require(false, name_in(index_[first_damaged]));
}

Bytes Container::section(std::string_view name) const {
  const auto found = sections_.find(name);
  require(found != sections_.end(), name);
  return found->second;
}

void Container::require(bool sound, std::string_view part) const {
  if (!sound) throw Error(fmt::format("{} is damaged, in {}", file_->path().string(), part), pack_again);
}

ContainerWriter::ContainerWriter(const Path& target) : file_(target), pending_(write_size) {
  append(std::array<std::byte, section_alignment>{});  // the preamble comes last, so an unfinished file has no magic
}

uint64_t ContainerWriter::stored_size(uint64_t size) {
  return round_up(size, section_alignment) + sizeof(SectionEntry);
}

void ContainerWriter::add(std::string_view name, Bytes content) {
  SectionEntry entry{.offset = size_, .size = content.size(), .checksum = hash_bytes(content)};
  if (name.size() >= sizeof entry.name) throw std::length_error("section name too long");
  name.copy(entry.name, name.size());
  index_.push_back(entry);
  append(content);
  align();
}

void ContainerWriter::finish() {
  const Bytes index = std::as_bytes(std::span(index_));
  append(index);
  flush();
  Preamble preamble{{}, container_version, size_, index_.size(), hash_bytes(index)};
  magic.copy(preamble.magic, magic.size());
  file_.overwrite(0, std::as_bytes(std::span(&preamble, 1)));
  file_.publish();
}

void ContainerWriter::append(Bytes bytes) {
  while (!bytes.empty()) {
    const size_t used = size_ - file_.size(), count = std::min(bytes.size(), write_size - used);
    std::memcpy(pending_.data() + used, bytes.data(), count);
    size_ += count;
    bytes = bytes.subspan(count);
    if (used + count == write_size) flush();
  }
}

void ContainerWriter::align() {
  static constexpr std::array<std::byte, section_alignment> zeros{};
  append(std::span(zeros).first(round_up(size_, section_alignment) - size_));
}

void ContainerWriter::flush() { file_.append(pending_.span().first(size_ - file_.size())); }

}  // namespace hotrow

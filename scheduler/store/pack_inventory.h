#pragma once

#include <vector>

#include "runtime/base/file.h"

// What packing has left in the user's cache. Other files there are neither listed nor removed.
namespace hotrow {

struct CacheEntry {
  enum class State { ready, packing, unfinished };

  Path path;  // a pack, a work folder, or a pack's temporary file
  Path pack;  // the pack that it is, or would become
  std::string model;
  uint64_t bytes = 0;
  State state = State::ready;

  // `name` is a file's, or a model's as -m takes it.
  bool has_name(std::string name) const;
};

// Sorted by name.
std::vector<CacheEntry> list_pack_cache();
// Takes no lock. A cache that cannot be read has none.
std::vector<CacheEntry> list_ready_packs();

// An Error if another process is making that pack. One that has already loaded it goes on running.
void remove_from_pack_cache(const CacheEntry& entry);

}  // namespace hotrow

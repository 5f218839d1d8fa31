#pragma once

#include <functional>
#include <string>

#include "scheduler/packing/packer.h"

namespace hotrow {

struct ModelRequest {
  std::string model;                       // a folder, a GGUF or .hotrow file, or a Hub name
  bool exact = false;                      // the source's weights, not a pack
  bool refresh = false;                    // ask the Hub for a newer revision
  bool keep_pages = true;                  // leave a pack mapped in after checking it; not if much of it goes to a GPU
  uint64_t available_memory = UINT64_MAX;  // a larger pack is not read whole to check it
  std::string activation;                  // for a GGUF file, in place of its architecture's
  bool must_pack = false;                  // a GGUF file too, which otherwise runs as it is unless `pack` has a target
  bool may_be_head = false;                // a GGUF file with only an MTP block, or Gemma 4's assistant
  PackOptions pack;
  Path pack_target;               // where to pack; empty for the cache
  std::function<bool()> confirm;  // asks whether to start the long work just announced; if empty, it starts

  bool will_pack(bool gguf) const { return !exact && (!gguf || must_pack || pack.max_kl || pack.bits); }
};

}  // namespace hotrow

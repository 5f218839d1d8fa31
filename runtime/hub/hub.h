#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/base/file.h"
#include "runtime/base/reporter.h"

namespace hotrow {

// Whether `text` has the form OWNER/NAME, with @REVISION, :TAG or both in either order. A relative path may have it
// too.
bool is_hub_name(std::string_view text);
// One spelling for each such name: OWNER/NAME@REVISION:TAG.
std::string normal_hub_name(std::string_view text);

// Weights that are about to be downloaded.
struct HubDownload {
  std::string repository;           // OWNER/NAME
  Path folder;                      // the snapshot; for safetensors, it already holds every other file
  uint64_t total_bytes = 0;         // cached or not
  uint64_t remaining_bytes = 0;     // what the cache lacks
  double gguf_bits_per_weight = 0;  // as a GGUF model's tag suggests; 0 for any other
  std::string smaller_tag;          // a smaller GGUF model in this repository; may be empty
  bool is_pack = false;

  bool is_gguf() const { return gguf_bits_per_weight > 0; }
  bool is_folder() const { return !is_gguf() && !is_pack; }
};

struct HubRequest {
  std::string name;
  bool weights = true;   // false: only the config and tokenizer files, a GGUF model's first part, or a pack
  bool refresh = false;  // the user asked for a newer revision
  // Returns false if the weights are not needed after all. May throw, to refuse the download.
  std::function<bool(const HubDownload&)> before_weights;
  // Called once, after the first seconds of the weights. May throw too.
  std::function<void(double bytes_per_second)> on_rate;
};

// A model's path is its snapshot folder in the Hugging Face cache. A GGUF model's or a pack's is the file in that
// folder, or its first part. Do not resolve that link: the other files lie beside it.
struct CachedModel {
  enum class State { incomplete, damaged, sound };
  State state = State::incomplete;
  Path path;            // of an incomplete model, only if it is known to be a folder
  std::string problem;  // "lacks config.json"; empty if no one file is to blame
};

// Uses no network.
CachedModel find_cached_model(const HubRequest& request, Reporter& reporter);
// The Hub name of an MTP head that lies beside a downloaded GGUF model or pack, or empty. Uses no network.
std::string find_mtp_head_beside(std::string_view name);
// Asks the Hub for the revision's commit, downloads what is missing or damaged, and returns the model's path.
Path download_model(const HubRequest& request, Reporter& reporter);

}  // namespace hotrow

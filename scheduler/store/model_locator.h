#pragma once

#include "runtime/formats/container.h"
#include "scheduler/store/long_work.h"

namespace hotrow {

// A path that exists wins over a Hub name. So does one that looks like a mistyped path.
bool means_hub(const std::string& name);

// Throws an Error if the request needs the source weights, which the pack called `name` lacks.
void require_use_for_pack(const std::string& name, const ModelRequest& request);

// Whether the source weights are on this machine.
bool has_source(const ModelRequest& request, Reporter& reporter);

// Takes what -m gave to a source on this machine, or to a ready pack if the source is gone.
class Locator {
 public:
  struct Found {
    Path source;  // if there is no pack
    std::optional<Container> pack;
  };
  // Sees a folder's documents before its weights are downloaded. Returns its pack's estimate, if it will be packed.
  using Examine = std::function<std::optional<PackEstimate>(const Path& folder)>;

  // Without `examine`, no weights are needed.
  Locator(const ModelRequest& request, size_t threads, Reporter& reporter, Examine examine = {});

  // Downloads what is needed. Without `takes_pack`, only the source will do.
  Found locate(bool takes_pack);
  LongWork& work() { return work_; }

 private:
  Found locate_on_hub(bool takes_pack);
  Found without_source(Container pack);
  std::optional<Container> pack_of(std::optional<uint64_t> fingerprint);
  std::optional<Container> pack_of_snapshot(const Path& folder);
  std::optional<PackEstimate> estimate_pack_after(const HubDownload& download) const;

  const ModelRequest& request_;
  size_t threads_;
  Reporter& reporter_;
  Examine examine_;
  LongWork work_;
};

}  // namespace hotrow

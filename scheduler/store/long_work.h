#pragma once

#include "runtime/hub/hub.h"
#include "scheduler/store/model_request.h"

namespace hotrow {

// What comes before a model's download and its packing: the disks are checked for both at once, and work of over ten
// minutes is announced with its size, its time and the quicker way. The request's `confirm` is asked at most once.
class LongWork {
 public:
  LongWork(const ModelRequest& request, Reporter& reporter) : request_(request), reporter_(reporter) {}

  // `pack` is what follows the download, if the model will be packed.
  void before_download(const HubDownload& download, const std::optional<PackEstimate>& pack);
  void on_download_rate(double bytes_per_second);
  void before_pack(const PackEstimate& pack, bool from_gguf);

 private:
  void announce_download(double bytes_per_second, std::string_view basis);
  void announce(double seconds, std::string_view work, std::string_view quicker_way);

  const ModelRequest& request_;
  Reporter& reporter_;
  HubDownload download_;
  std::optional<PackEstimate> pack_;
  bool announced_ = false;
};

// The disk that packing a GGUF model needs, before its header is known. It has no time.
PackEstimate estimate_gguf_pack(const HubDownload& download, const PackOptions& options);

}  // namespace hotrow

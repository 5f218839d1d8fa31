#include "scheduler/store/long_work.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/disk_space.h"
#include "runtime/base/error.h"
#include "runtime/base/memo.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr double long_work_seconds = 600;
constexpr double assumed_download_rate = 100e6 / 8;  // bytes a second, until the real rate is known

constexpr std::string_view run_gguf_as_stored = "`hotrow run` without --max-kl or --bits runs a GGUF file as it is";

std::string suggest_gguf(std::string_view tag_here, std::string_view hub_id) {
  const std::string name = tag_here.empty() ? "OWNER/NAME-GGUF:Q4_K_M, from a repository that has this model's"
                                            : fmt::format("{}:{}", hub_id, tag_here);
  return fmt::format("a quantised GGUF file is smaller and needs no packing: -m {}", name);
}

}  // namespace

void LongWork::before_download(const HubDownload& download, const std::optional<PackEstimate>& pack) {
  download_ = download;
  pack_ = pack;
  std::vector<DiskNeed> needs = {{download.folder, download.remaining_bytes}};
  if (pack) {
    const Path& target = request_.pack_target;
    const Path folder = target.empty() ? own_cache_folder() : absolute(target).parent_path();
    needs.push_back({folder, pack->most_bytes});
    needs.push_back({request_.pack.kept_work.empty() ? folder : request_.pack.kept_work, pack->work_bytes});
  }
  require_disk_space(needs, pack ? "the download with its packing" : "the download");
  if (pack && !download.is_gguf()) {
    reporter_.note(fmt::format("after a download of {}, {}", format_bytes(download.total_bytes), describe(*pack)));
  }
  announce_download(assumed_download_rate, "at 100 Mbit/s");
}

void LongWork::on_download_rate(double bytes_per_second) {
  announce_download(bytes_per_second, fmt::format("at this link's {}/s", format_bytes(std::llround(bytes_per_second))));
}

void LongWork::before_pack(const PackEstimate& pack, bool from_gguf) {
  announce(pack.seconds, fmt::format("packing makes a file of up to {}", format_bytes(pack.most_bytes)),
           from_gguf ? std::string(run_gguf_as_stored) : suggest_gguf("", ""));
}

void LongWork::announce_download(double bytes_per_second, std::string_view basis) {
  const double download_seconds = static_cast<double>(download_.remaining_bytes) / bytes_per_second;
  const double pack_seconds = pack_ ? pack_->seconds : 0;
  std::string work = fmt::format("{} to download ({} {})", format_bytes(download_.remaining_bytes),
                                 format_duration(download_seconds), basis);
  if (pack_seconds > 0) work += fmt::format(", then packing ({})", format_duration(pack_seconds));
  const bool is_smallest = !download_.is_folder() && download_.smaller_tag.empty();
  announce(download_seconds + pack_seconds, work,
           is_smallest ? "" : suggest_gguf(download_.smaller_tag, download_.repository));
}

void LongWork::announce(double seconds, std::string_view work, std::string_view quicker_way) {
  if (announced_ || seconds <= long_work_seconds) return;
  announced_ = true;
  reporter_.note(fmt::format("this will take about {}: {}", format_duration(seconds), work));
  if (!quicker_way.empty()) reporter_.note(fmt::format("  quicker: {}", quicker_way));
  if (request_.confirm && !request_.confirm()) {
    throw Error("stopped, as you asked", "run the command again and answer y, or add --yes");
  }
}

PackEstimate estimate_gguf_pack(const HubDownload& download, const PackOptions& options) {
  const double parameters = 8 * static_cast<double>(download.total_bytes) / download.gguf_bits_per_weight;
  constexpr double default_bits = 5, most_bits = 8;
  const double bits = options.is_default() ? default_bits : std::min(options.bits.value_or(most_bits), most_bits);
  const auto bytes = static_cast<uint64_t>(parameters * bits / 8);
  return {.least_bytes = bytes, .most_bytes = bytes, .work_bytes = bytes};
}

}  // namespace hotrow

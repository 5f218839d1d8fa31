#include "runtime/formats/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <set>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr auto download_again = "download or copy the file again";
constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit

void require_size(Bytes content, uint64_t start, uint64_t length, const std::string& origin) {
  if (start <= content.size() && length <= content.size() - start) return;
  throw Error(fmt::format("{} is truncated: it has {} bytes and needs at least {}", origin, content.size(),
                          std::max(length, start + length)),
              download_again);
}

// The JSON library would convert any number.
void require_natural_numbers(const Json& entry, const char* key, std::string_view name, const std::string& origin) {
  const auto& list = entry.at(key).get_ref<const Json::array_t&>();
  if (std::all_of(list.begin(), list.end(), [](const Json& number) { return number.is_number_unsigned(); })) return;
  throw Error(fmt::format("{}: tensor {}: its {} must be natural numbers", origin, printable(name), key),
              download_again);
}

}  // namespace

StoredTensors parse_safetensors(Bytes content, const std::string& origin) {
  refuse_lfs_pointer(content, origin);
  uint64_t header_bytes = 0;
  require_size(content, 0, sizeof header_bytes, origin);
  std::memcpy(&header_bytes, content.data(), sizeof header_bytes);
  if (header_bytes > max_header_bytes) {
    throw Error(fmt::format("{} is not a safetensors file: its header claims {}", origin, format_bytes(header_bytes)),
                download_again);
  }
  require_size(content, sizeof header_bytes, header_bytes, origin);
  const uint64_t data_start = sizeof header_bytes + header_bytes;

  const std::string_view text = text_of(content.subspan(sizeof header_bytes, header_bytes));
  return read_json(text, origin, download_again, [&](const Json& header) {
    StoredTensors tensors;
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == "__metadata__") continue;
      for (const char* key : {"shape", "data_offsets"}) require_natural_numbers(entry, key, name, origin);
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
      if (begin > end)
        throw Error(fmt::format("{}: tensor {} ends before it starts", origin, printable(name)), download_again);
      require_size(content, data_start, end, origin);
      tensors[name] = {origin, entry.at("dtype").get<std::string>(), entry.at("shape").get<std::vector<size_t>>(),
                       content.subspan(data_start + begin, end - begin)};
    }
    return tensors;
  });
}

std::vector<std::string> parse_shard_index(std::string_view json, const std::string& origin) {
  return read_json(json, origin, download_again, [&](const Json& index) {
    std::set<std::string> names;
    for (const Json& name : index.at("weight_map")) names.insert(name.get<std::string>());
    for (const std::string& name : names) {
      const bool is_file_name = name.size() <= NAME_MAX && name.find('/') == name.npos && name.find('\0') == name.npos;
      if (is_file_name && name.ends_with(".safetensors")) continue;
      throw Error(fmt::format("{} names an invalid shard, {:.200}", origin, Json(name).dump()), download_again);
    }
    if (names.empty()) throw Error(fmt::format("{} names no shards", origin), download_again);
    return std::vector<std::string>(names.begin(), names.end());
  });
}

}  // namespace hotrow

#include "runtime/hub/documents.h"

#include <fmt/core.h>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/formats/safetensors.h"
#include "runtime/hub/names.h"

namespace hotrow::hub {

std::string parse_commit(std::string_view reply, std::string_view url) {
  std::string commit =
      read_json(reply, url, bad_reply_fix, [](const Json& model) { return model.at("sha").get<std::string>(); });
  if (!is_hash(commit)) {
    throw Error(fmt::format("{} gave an invalid commit, \"{}\"", url, printable(commit)), std::string(bad_reply_fix));
  }
  return commit;
}

Listing parse_listing(std::string_view reply, std::string_view url) {
  return read_json(reply, url, bad_reply_fix, [](const Json& entries) {
    Listing files;
    for (const Json& entry : entries.get_ref<const Json::array_t&>()) {
      if (entry.at("type") != "file") continue;
      const auto lfs = entry.find("lfs");
      const Json& content = lfs != entry.end() && !lfs->is_null() ? *lfs : entry;
      const auto name = entry.at("path").get<std::string>();
      files[name] = {name, content.at("size").get<uint64_t>(), content.at("oid").get<std::string>()};
    }
    return files;
  });
}

std::string format_listing(const Listing& listing) {
  Json entries = Json::array();
  for (const auto& [name, file] : listing) {
    entries.push_back({{"type", "file"}, {"path", name}, {"size", file.size}, {"oid", file.checksum}});
  }
  return entries.dump();
}

std::set<std::string> read_shard_names(const Path& index) {
  const std::vector<std::string> shards = parse_shard_index(read_file(index, document_limit), index);
  for (const std::string& name : shards) {
    if (is_plain_file_name(name)) continue;
    throw Error(fmt::format("{} names an invalid shard, \"{}\"", index.string(), printable(name)),
                "try --refresh; if that fails too, the model's author must correct the index");
  }
  return {shards.begin(), shards.end()};
}

bool saved_listing_lacks(const Path& listing, const std::string& name) {
  try {
    return read_json(read_file(listing, document_limit), listing.string(), "", [&](const Json& document) {
      return document.at("format_version") == 1 && document.at("files").is_object() &&
             !document.at("files").contains(name);
    });
  } catch (const Error&) {
    return false;  // another program's optional file: without it, the Hub is asked
  }
}

}  // namespace hotrow::hub

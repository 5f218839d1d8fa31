#include <fmt/format.h>

#include <algorithm>

#include "apps/cli/commands.h"
#include "runtime/base/error.h"
#include "runtime/base/json.h"
#include "runtime/base/memo.h"
#include "runtime/base/units.h"
#include "scheduler/store/pack_by_name.h"

namespace hotrow::app {
namespace {

using State = CacheEntry::State;

const char* state_name(State state) {
  return state == State::ready ? "ready" : state == State::packing ? "packing" : "unfinished";
}

void print_entries(const std::vector<CacheEntry>& entries, bool json, bool removed) {
  Json objects = Json::array();
  for (const CacheEntry& entry : entries) {
    const char* state = removed ? "removed" : state_name(entry.state);
    objects.push_back(
        {{"model", entry.model}, {"path", entry.path.native()}, {"bytes", entry.bytes}, {"state", state}});
    if (!json)
      print(fmt::format("{:10} {:>10}  {}\n", state, format_bytes(entry.bytes), entry.path.filename().native()));
  }
  if (json) print_json(objects);
}

}  // namespace

void models_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  std::optional<std::string> name;
  bool clean = false, json = false;
  flags.add("remove", "NAME", name, "remove one file of the list, or every pack of the model of that name");
  flags.add("clean", clean, "remove what unfinished packing left behind");
  flags.add("json", json, "print the list as JSON");
  if (!flags.parse(arguments)) return;

  std::vector<CacheEntry> entries = list_pack_cache();
  const bool removes = name || clean;
  const auto named = [&](const CacheEntry& entry) { return name && is_named(entry, *name); };
  if (name && std::none_of(entries.begin(), entries.end(), named)) {
    throw Error(fmt::format("{} has no pack of \"{}\"", own_cache_folder().string(), *name),
                "give a name that `hotrow models` lists");
  }
  if (removes) {
    std::erase_if(entries, [&](const CacheEntry& entry) {
      return !named(entry) && !(clean && entry.state == State::unfinished);
    });
    // One that is being packed stops the command, so those go first.
    std::stable_partition(entries.begin(), entries.end(),
                          [](const auto& entry) { return entry.state == State::packing; });
    for (const CacheEntry& entry : entries) remove_from_pack_cache(entry);
  }
  print_entries(entries, json, removes);
  uint64_t bytes = 0;
  for (const CacheEntry& entry : entries) bytes += entry.bytes;
  reporter.note(
      fmt::format("{} {} {}", format_bytes(bytes), removes ? "freed in" : "of packs in", own_cache_folder().string()));
}

}  // namespace hotrow::app

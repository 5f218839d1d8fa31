#pragma once

#include "scheduler/store/pack_cache.h"
#include "scheduler/store/pack_inventory.h"

// Finds a ready pack from what -m gave, when its source is gone. A pack's file name is no proof, since models of
// different owners and folders share names: only a recorded fingerprint is. Nothing here throws on a read-only cache.
namespace hotrow {

// Records that the Hub name `name` stands for the source with this fingerprint.
void remember_hub_name(const std::string& name, uint64_t fingerprint);
std::optional<uint64_t> fingerprint_of_hub_name(const std::string& name);

// The pack of the source with `fingerprint`, at the request's settings.
std::optional<Container> find_pack(std::optional<uint64_t> fingerprint, const ModelRequest& request, size_t threads,
                                   Reporter& reporter);

// Whether `path` is gone, or is a folder that holds no weights.
bool has_lost_weights(const Path& path);
// The pack of what was at such a path. Whatever documents are left there must be the pack's own.
std::optional<Container> find_pack_of_path(const Path& path, const ModelRequest& request, size_t threads,
                                           Reporter& reporter);

// As `entry.has_name()`, but a Hub name or a path whose source is known leaves out the packs of other sources.
bool is_named(const CacheEntry& entry, const std::string& name);

// Names the packs that have the model's name, for a user who knows that one of them is right.
void mention_similar_packs(const std::string& name, Reporter& reporter);

}  // namespace hotrow

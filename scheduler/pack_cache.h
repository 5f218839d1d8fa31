#pragma once

#include "runtime/files/container.h"
#include "scheduler/model_request.h"

// Packs that are made on first use of a folder, kept in the user's cache under the source's fingerprint.
namespace hotrow {

Path pack_cache_folder();
// The file that is locked while `pack` is being made or checked.
Path pack_lock_path(const Path& pack);

// A hash of all the source's files. They are read again only when a size, time or inode has changed.
uint64_t source_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter);

// The verified pack of `source` with these options, made now if it is missing or damaged.
Container cached_pack(cpu::Team& team, const Model& source, const ModelRequest& request, Reporter& reporter);

// Packs to the request's target, replacing what is there.
Container pack_to(cpu::Team& team, const Model& source, const ModelRequest& request, Reporter& reporter);

}  // namespace hotrow

#pragma once

#include <optional>

#include "runtime/formats/container.h"
#include "scheduler/store/model_request.h"

// Packs that are made on first use of a folder, kept in the user's cache under the source's fingerprint.
namespace hotrow {

// The file that is locked while `pack` is being made. It may not exist, nor its folder.
Path pack_lock_path(const Path& pack);
// Whether a pack in the cache was made from that source with the request's settings.
bool has_settings_of(const Path& pack, uint64_t fingerprint, const ModelRequest& request);
// What the name of a pack starts with.
std::string pack_name_start(std::string_view model_name);

// A hash of all the source's files. They are read again only when a size, time or inode has changed.
uint64_t source_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter);
// The fingerprint of the source that was last seen at `path`, which may be gone.
std::optional<uint64_t> last_fingerprint(const Path& path);
// For a source that runs without a pack, so that its path never stands for a pack of earlier content.
void refresh_fingerprint(cpu::Team& team, const Model& source, Reporter& reporter);

// A verified pack, or nothing if it is missing, damaged or made for other arithmetic than `source`, which is null if
// it is gone. Writes nothing and takes no lock.
std::optional<Container> open_ready_pack(const Path& path, const Model* source, const ModelRequest& request,
                                         size_t threads, Reporter& reporter);
Path cached_pack_path(const Model& source, uint64_t fingerprint, const ModelRequest& request);

// Packs to the request's target, replacing what is there; or without one into the cache, unless another process does.
Container make_pack(cpu::Team& team, const Model& source, uint64_t fingerprint, const ModelRequest& request,
                    Reporter& reporter);

}  // namespace hotrow

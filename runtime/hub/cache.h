#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "runtime/hub/documents.h"
#include "runtime/hub/names.h"

namespace hotrow::hub {

// One commit of one model in the Hugging Face cache, with huggingface_hub's layout and locks.
// Every name and checksum given to it must have passed the checks in names.h.
class Snapshot {
 public:
  Snapshot(const Path& cache_root, const ModelName& model, std::string commit);
  // The commit that the cache has on record for the model's revision. It may lack any of its files.
  static std::optional<Snapshot> find(const Path& cache_root, const ModelName& model);

  const std::string& commit() const { return commit_; }
  Path folder() const { return model_folder_ / "snapshots" / commit_; }
  bool has(const std::string& name) const;
  bool has_whole(const RemoteFile& file) const;
  // Whether its content is cached, for this commit or another.
  bool has_content(const RemoteFile& file) const;
  // Whether the commit is known to have no such file, as opposed to its not having been downloaded.
  bool is_known_absent(const std::string& name) const;
  uint64_t bytes_to_download(const RemoteFile& file) const;
  // What record_listing() saved. Nothing if another program filled the snapshot.
  std::optional<Listing> recorded_listing() const;
  // The files that are there, without sizes or checksums.
  Listing present_files() const;

  void record_listing(const Listing& listing) const;
  void record_absent(const std::string& name) const;
  void record_as(const std::string& revision) const;
  // Removes the cached content of `file` if it no longer has its checksum.
  void discard_if_damaged(const RemoteFile& file, Reporter& reporter) const;
  // Links `file` into the snapshot. If its content is not cached yet, `complete` must first append the rest of it to
  // what earlier runs left. Content with the wrong checksum is deleted; if it was all new, that is an Error.
  void add(const RemoteFile& file, const std::function<void(const File& partial)>& complete, Reporter& reporter) const;

 private:
  FileLock lock(const RemoteFile& file, Reporter& reporter) const;
  void fill_blob(const RemoteFile& file, const std::function<void(const File&)>& complete) const;
  Path blob(const RemoteFile& file) const { return model_folder_ / "blobs" / file.checksum; }
  Path partial_blob(const RemoteFile& file) const { return blob(file) += ".incomplete"; }
  Path listing_path() const { return model_folder_ / ".hotrow" / (commit_ + ".json"); }
  Path absence_marker(const std::string& name) const { return model_folder_ / ".no_exist" / commit_ / name; }

  Path model_folder_;
  Path lock_folder_;
  std::string commit_;
};

}  // namespace hotrow::hub

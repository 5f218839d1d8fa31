#pragma once

#include <string>
#include <vector>

#include "runtime/hub/documents.h"
#include "runtime/hub/names.h"

namespace hotrow::hub {

// The files of one model among a repository's GGUF files and packs. All are in its listing, and their names are plain
// paths.
struct FileChoice {
  std::vector<std::string> parts;  // in order; one, unless the model is split
  std::vector<std::string> activation_counts;
  bool is_pack = false;
  double bits_per_weight = 0;  // of a GGUF model: the most that its tag allows
};

bool has_file_models(const Listing& listing);
// The model that `model.tag` selects, or the only one if that is empty; packs then count only where there is no GGUF
// model. Otherwise an Error lists the choices.
FileChoice choose_files(const Listing& listing, const ModelName& model);
// The file with an MTP head for that model, whose bits are nearest to its own. Empty if there is none.
std::string choose_mtp_head(const Listing& listing, const ModelName& model);
// The tag of the model that is nearest to Q4_K_M among those of under `bytes`. Empty if there is none.
std::string smaller_gguf_tag(const Listing& listing, uint64_t bytes);

}  // namespace hotrow::hub

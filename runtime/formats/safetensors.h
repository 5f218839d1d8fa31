#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/base/file.h"

namespace hotrow {

struct StoredTensor {
  std::string file;  // for errors
  std::string type;  // as the file spells it: "BF16"
  std::vector<size_t> shape;
  Bytes data;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// The tensors of a safetensors file, as views of `content`. `origin` names the file in errors.
StoredTensors parse_safetensors(Bytes content, const std::string& origin);

// The file names in a model.safetensors.index.json, each once.
std::vector<std::string> parse_shard_index(std::string_view json, const std::string& origin);

}  // namespace hotrow

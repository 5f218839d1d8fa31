#include "runtime/files/model_folder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/files/safetensors.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

constexpr size_t max_document_bytes = 256 * MiB;
constexpr auto mismatch_fix = "check that config.json and the weights come from the same model";

// Hands out each tensor once, so that those left at the end are the ones that the architecture does not explain.
class TensorStore {
 public:
  TensorStore(StoredTensors tensors, Path folder) : tensors_(std::move(tensors)), folder_(std::move(folder)) {
    prefix_ = tensors_.contains("embed_tokens.weight") ? "" : "model.";  // a base model is saved without it
  }

  std::string in_model(std::string_view name) const { return prefix_ + std::string(name); }
  bool has(std::string_view name) const { return tensors_.contains(name); }

  // All axes but the last become the matrix's outputs.
  DenseMatrix take(const std::string& name, const std::vector<size_t>& shape) {
    const auto node = tensors_.extract(name);
    if (!node) throw Error(fmt::format("{}: tensor {} is missing", folder_.string(), name), mismatch_fix);
    const StoredTensor& tensor = node.mapped();
    if (tensor.shape != shape) {
      throw Error(fmt::format("{}: tensor {}: expected shape [{}], found [{}]", tensor.file, name,
                              fmt::join(shape, ", "), fmt::join(tensor.shape, ", ")),
                  mismatch_fix);
    }
    DenseMatrix matrix{tensor.data.data(), type_of(name, tensor), 1, shape.back()};
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) matrix.outputs *= shape[axis];
    if (bytes_in(matrix) != tensor.data.size()) {
      throw Error(fmt::format("{}: tensor {}: its shape needs {} bytes, but it has {}", tensor.file, name,
                              bytes_in(matrix), tensor.data.size()),
                  "download or copy the file again");
    }
    return matrix;
  }

  std::vector<float> take_vector(const std::string& name, size_t size) {
    std::vector<float> values(size);
    read_weights(take(name, {size}), 0, 0, size, values.data());
    return values;
  }

  void require_all_taken() const {
    for (const auto& [name, tensor] : tensors_) {
      if (name.ends_with("inv_freq")) continue;  // a buffer that older versions of transformers saved
      throw Error(fmt::format("{}: tensor {} is not part of this architecture", tensor.file, name), mismatch_fix);
    }
  }

 private:
  static Scalar type_of(const std::string& name, const StoredTensor& tensor) {
    for (const Scalar type : {Scalar::f32, Scalar::f16, Scalar::bf16}) {
      if (tensor.type == name_of(type)) return type;
    }
    throw Error(fmt::format("{}: tensor {} has type {}, which is not supported", tensor.file, name, tensor.type),
                "use the model's BF16, F16 or F32 weights");
  }

  StoredTensors tensors_;
  Path folder_;
  std::string prefix_;
};

Bytes map_into(Model& model, const Path& path) {
  return model.files.emplace_back(std::make_shared<MappedFile>(path))->bytes();
}

std::vector<std::string> weight_files(const Path& folder) {
  if (exists(folder / "model.safetensors")) return {"model.safetensors"};
  const Path index = folder / "model.safetensors.index.json";
  if (exists(index)) return parse_shard_index(read_file(index, max_document_bytes), index);
  throw Error(fmt::format("{} has neither model.safetensors nor model.safetensors.index.json", folder.string()),
              "download the model's safetensors weights; .bin and GGUF files are not supported");
}

TensorStore map_tensors(Model& model) {
  StoredTensors tensors;
  for (const std::string& name : weight_files(model.path)) {
    const Path path = model.path / name;
    if (!exists(path)) throw Error(fmt::format("the shard {} is missing", path.string()), "download it");
    StoredTensors shard = parse_safetensors(map_into(model, path), path);
    tensors.merge(shard);
    if (!shard.empty()) {
      throw Error(fmt::format("{}: tensor {} is also in another shard", path.string(), shard.begin()->first),
                  "download all the shards again, from one revision");
    }
  }
  return {std::move(tensors), model.path};
}

void take_matrix(TensorStore& store, const ModelConfig& config, const std::string& prefix, const TensorSpec& spec,
                 Layer& layer) {
  const std::string name = prefix + std::string(spec.name);
  const size_t outputs = config.size(spec.outputs), count = config.matrices(spec.role);
  std::vector<size_t> shape = {outputs, config.inputs(spec.role)};
  const bool stacked = config.routes(spec.role);
  if (stacked) shape.insert(shape.begin(), count);
  const DenseMatrix weights = store.take(name, shape);

  const std::string bias_name = name.substr(0, name.rfind('.')) + ".bias";
  const auto bias = !stacked && store.has(bias_name) ? store.take_vector(bias_name, outputs) : std::vector<float>();
  layer.matrices[spec.role].resize(count);
  for (size_t expert = 0; expert < count; ++expert) {
    std::get<SourceMatrix>(layer.matrices[spec.role][expert])
        .parts.push_back({name, output_range(weights, expert * outputs, outputs), bias});
  }
}

Layer take_layer(TensorStore& store, const ModelConfig& config, size_t index) {
  const std::string prefix = store.in_model(fmt::format("layers.{}.", index));
  const std::vector<TensorNames>& namings = config.architecture->namings;
  const auto present = std::find_if(namings.begin(), namings.end(), [&](const TensorNames& names) {
    return store.has(prefix + std::string(names.matrices.back().name));
  });
  const TensorNames& names = present != namings.end() ? *present : namings.front();

  Layer layer{.attention_norm = store.take_vector(prefix + "input_layernorm.weight", config.width),
              .ffn_norm = store.take_vector(prefix + "post_attention_layernorm.weight", config.width)};
  if (config.has_router())
    layer.router = store.take(prefix + std::string(names.router), {config.experts, config.width});
  for (const TensorSpec& spec : names.matrices) take_matrix(store, config, prefix, spec, layer);
  return layer;
}

void take_vocabulary(TensorStore& store, Model& model) {
  ModelConfig& config = model.config;
  const DenseMatrix embedding = store.take(store.in_model("embed_tokens.weight"), {config.vocabulary, config.width});
  DenseMatrix head = embedding;
  if (!config.tied_head || store.has("lm_head.weight")) {
    head = store.take("lm_head.weight", {config.vocabulary, config.width});
    config.tied_head = config.tied_head && head.type == embedding.type &&
                       std::equal(head.data, head.data + bytes_in(head), embedding.data);
  }
  model.embedding = embedding;
  model.head = config.tied_head ? embedding : head;
}

// A Hub snapshot is named by its commit, inside models--OWNER--NAME/snapshots/.
std::string folder_name(const Path& folder) {
  const Path path = canonical(folder);
  const std::string repository = path.parent_path().parent_path().filename();
  const bool snapshot = repository.starts_with("models--") && path.parent_path().filename() == "snapshots";
  return snapshot ? repository.substr(repository.rfind("--") + 2) : path.filename().string();
}

}  // namespace

Model open_folder_documents(const Path& folder) {
  Model model{.name = folder_name(folder), .path = folder};
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
                           "special_tokens_map.json", "chat_template.jinja"}) {
    const Path path = folder / name;
    if (!exists(path)) continue;
    const Bytes content = map_into(model, path);
    refuse_lfs_pointer(content, path);
    if (content.size() > max_document_bytes) {
      throw Error(fmt::format("{} is larger than the limit of {}", path.string(), format_bytes(max_document_bytes)),
                  "restore the file from the model's publisher");
    }
    model.documents[name] = text_of(content);
  }
  return model;
}

Model open_model_folder(const Path& folder) {
  Model model = open_folder_documents(folder);
  model.config = read_config(model);
  TensorStore store = map_tensors(model);
  take_vocabulary(store, model);
  model.final_norm = store.take_vector(store.in_model("norm.weight"), model.config.width);
  for (size_t layer = 0; layer < model.config.layers; ++layer) {
    model.layers.push_back(take_layer(store, model.config, layer));
  }
  store.require_all_taken();
  return model;
}

}  // namespace hotrow

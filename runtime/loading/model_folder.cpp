#include "runtime/loading/model_folder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/loading/weight_loader.h"
#include "runtime/model/documents.h"
#include "runtime/model/tensors.h"

namespace hotrow {
namespace {

constexpr auto named_templates_folder = "additional_chat_templates";

Bytes map_into(Model& model, const Path& path) {
  return model.files.emplace_back(std::make_shared<MappedFile>(path))->bytes();
}

std::vector<std::string> weight_files(const Path& folder) {
  if (exists(folder / "model.safetensors")) return {"model.safetensors"};
  const Path index = folder / "model.safetensors.index.json";
  if (exists(index)) return parse_shard_index(read_file(index, max_document_bytes), index);
  throw Error(fmt::format("{} has neither model.safetensors nor model.safetensors.index.json", folder.string()),
              "download the model's safetensors weights, or give -m a GGUF file itself; .bin files are not supported");
}

// Buffers that older versions of transformers saved, the scales of an 8-bit KV cache, the parts of a multimodal model
// that see and hear, and the clusters by which an assistant could skip most of its head.
bool is_unused(std::string_view name) {
  constexpr std::string_view endings[] = {"inv_freq", ".k_scale", ".v_scale", ".attn.bias", ".attn.masked_bias"};
  constexpr std::string_view modules[] = {"vision_tower.",    "multi_modal_projector.", "embed_vision.",
                                          "vision_embedder.", "audio_tower.",           "embed_audio."};
  constexpr std::string_view starts[] = {"model.visual.", "visual.", "masked_embedding."};
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); }) ||
         std::ranges::any_of(modules, [&](std::string_view part) { return name.find(part) != name.npos; }) ||
         std::ranges::any_of(starts, [&](std::string_view start) { return name.starts_with(start); });
}

// The names of GGUF's block types mean nothing in a safetensors file, where a tensor may be transposed or ragged.
void refuse_block_types(const StoredTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (uint32_t id = 0; id < weight_types; ++id) {
      const auto type = static_cast<WeightType>(id);
      if (is_float(type) || tensor.type != name_of(type)) continue;
      throw Error(fmt::format("{}: tensor {} has type {}, which safetensors does not have", tensor.file,
                              printable(name), tensor.type),
                  "use the model's BF16, F16 or F32 weights");
    }
  }
}

StoredTensors map_tensors(Model& model) {
  StoredTensors tensors;
  for (const std::string& name : weight_files(model.path)) {
    const Path path = model.path / name;
    if (!exists(path)) throw Error(fmt::format("the shard {} is missing", path.string()), "download it");
    StoredTensors shard = parse_safetensors(map_into(model, path), path);
    tensors.merge(shard);
    if (!shard.empty()) {
      throw Error(fmt::format("{}: tensor {} is also in another shard", path.string(), printable(shard.begin()->first)),
                  "download all the shards again, from one revision");
    }
  }
  std::erase_if(tensors, [](const auto& entry) { return is_unused(entry.first); });
  refuse_block_types(tensors);
  return tensors;
}

// "model.", "transformer.", or nothing if a base model was saved.
std::string prefix_of(const StoredTensors& tensors) {
  for (const std::string_view embedding : tensor_registry().embedding.folder) {
    const std::string ending = std::string(embedding) + ".weight";
    for (const auto& entry : tensors) {
      if (entry.first.ends_with(ending)) return entry.first.substr(0, entry.first.size() - ending.size());
    }
  }
  return "model.";
}

// A Hub snapshot is named by its commit, inside models--OWNER--NAME/snapshots/.
std::string folder_name(const Path& folder) {
  const Path path = canonical(folder);
  const std::string repository = path.parent_path().parent_path().filename();
  const bool snapshot = repository.starts_with("models--") && path.parent_path().filename() == "snapshots";
  return snapshot ? repository.substr(repository.rfind("--") + 2) : path.filename().string();
}

void read_extra_documents(Model& model) {
  const auto read = [](const Path& path) {
    std::string text = read_file(path, max_document_bytes);
    refuse_lfs_pointer(bytes_of(text), path);
    require_utf8(text, path.native());
    return text;
  };
  for (const char* name : {processor_template_document, pooling_document}) {
    if (exists(model.path / name)) model.documents[name] = model.own(read(model.path / name));
  }
  if (!is_directory(model.path / named_templates_folder)) return;
  Json templates = Json::object();
  for (const Path& path : std::filesystem::directory_iterator(model.path / named_templates_folder)) {
    if (is_extra_document_file((named_templates_folder / path.filename()).native()))
      templates[path.stem()] = read(path);
  }
  model.documents[named_templates_document] = model.own(dump_json(templates));
}

}  // namespace

bool is_extra_document_file(std::string_view name) {
  const Path path = name;
  const bool is_hidden = path.filename().native().starts_with('.');  // such as the ._NAME files of macOS
  return name == processor_template_document || name == pooling_document ||
         (path.parent_path() == named_templates_folder && path.extension() == ".jinja" && !is_hidden);
}

void copy_extra_documents(const Model& source, Model& packed) {
  for (const char* name : {named_templates_document, processor_template_document, pooling_document}) {
    packed.documents.erase(name);
    if (source.documents.contains(name)) packed.documents[name] = packed.own(std::string(source.documents.at(name)));
  }
}

std::vector<const char*> folder_document_names(bool has_tokenizer_json) {
  std::vector<const char*> names = {"config.json",           "generation_config.json",  "tokenizer.json",
                                    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"};
  if (!has_tokenizer_json) names.insert(names.end(), {"vocab.json", "merges.txt"});
  return names;
}

Model open_folder_documents(const Path& folder) {
  Model model{.name = folder_name(folder), .path = folder};
  for (const char* name : folder_document_names(exists(folder / "tokenizer.json"))) {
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
  read_extra_documents(model);
  return model;
}

Model open_model_folder(const Path& folder) {
  Model model = open_folder_documents(folder);
  model.config = read_config(model);
  model.exact = true;
  StoredTensors tensors = map_tensors(model);
  const std::string prefix = prefix_of(tensors);
  TensorStore store(std::move(tensors), folder, "check that config.json and the weights come from the same model");
  take_weights(store, SourceKind::folder, prefix, model);
  return model;
}

}  // namespace hotrow

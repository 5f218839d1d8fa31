#include "runtime/loading/gguf_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/formats/gguf_types.h"
#include "runtime/loading/gguf_config.h"
#include "runtime/loading/gguf_keys.h"
#include "runtime/loading/mtp_head.h"
#include "runtime/loading/weight_loader.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

// NAME-00001-of-00003.gguf and so on, or just `path`. A link in the Hub's cache has its siblings beside it, not beside
// its target.
std::vector<Path> parts_of(const Path& path, const GgufHeader& header) {
  const double count = header.number("split.count").value_or(1), index = header.number("split.no").value_or(0);
  if (count == 0 || count == 1) return {path};
  if (!(index >= 0 && index < count && count <= 65535))
    header.refuse(fmt::format("it claims to be part {} of {}", index + 1, count));
  const auto ending = [&](double part) { return fmt::format("-{:05.0f}-of-{:05.0f}.gguf", part + 1, count); };
  if (!path.native().ends_with(ending(index))) {
    header.refuse(fmt::format("it is part {} of {}, but its name does not end in {}", index + 1, count, ending(index)),
                  "give the parts their original names");
  }
  const std::string stem = path.native().substr(0, path.native().size() - ending(index).size());
  std::vector<Path> paths;
  paths.reserve(static_cast<size_t>(count));
  for (int part = 0; part < count; ++part) paths.emplace_back(stem + ending(part));
  return paths;
}

GgufHeader map_part(const Path& path, Model& model) {
  if (!exists(path))
    throw Error(fmt::format("the shard {} is missing", path.string()), "download it beside the others");
  return {model.files.emplace_back(std::make_shared<MappedFile>(path))->bytes(), path};
}

std::vector<Path> find_parts(const Path& path) { return parts_of(path, {MappedFile(path).bytes(), path}); }

// What a folder's small files would say.
void describe_text(const GgufHeader& header, Model& model) {
  const auto add = [&](const char* name, const Json& json) { model.documents[name] = model.own(dump_json(json)); };
  const std::vector<std::string_view> tokens = header.texts("tokenizer.ggml.tokens");
  Json markers = Json::object();
  for (const std::string marker : {"bos_token", "eos_token"}) {
    const double id = header.number("tokenizer.ggml." + marker + "_id").value_or(-1);
    if (id >= 0 && id < static_cast<double>(tokens.size())) markers[marker] = tokens[static_cast<size_t>(id)];
  }
  add("tokenizer_config.json", markers);
  if (const auto text = header.text("tokenizer.chat_template")) model.documents["chat_template.jinja"] = *text;
}

float sparse_threshold(const GgufHeader& header) {
  constexpr auto variable = "LLAMA_SPARSE_PRED_THRESHOLD";  // PowerInfer's own override
  const std::string text = environment(variable);
  char* end = nullptr;
  const double value =
      text.empty() ? header.number("powerinfer.sparse_threshold").value_or(0) : std::strtod(text.c_str(), &end);
  if (std::fabs(value) < 1e30 && (text.empty() || *end == '\0')) return static_cast<float>(value);
  if (text.empty()) header.refuse("powerinfer.sparse_threshold is not a finite number");
  throw UsageError(fmt::format("{} cannot be \"{}\"", variable, printable(text)), "set it to a number, or unset it");
}

}  // namespace

void add_gguf_tensors(const GgufHeader& header, Bytes content, StoredTensors& tensors) {
  refuse_forked_weights(header);
  for (const GgufHeader::Tensor& tensor : header.tensors()) {
    // Ollama gives a Phi-3 without LongRoPE empty lists of factors.
    const bool no_factors = tensor.name.starts_with("rope_factors_") && tensor.shape == std::vector<size_t>{0};
    if (is_vision_tensor(tensor.name) || no_factors) continue;
    const WeightType type = weight_type_of(header, tensor);
    const std::string name = printable(tensor.name);
    double weights = 1;  // cannot overflow
    for (const size_t size : tensor.shape) weights *= static_cast<double>(size);
    if (weights > 0x1p50 || tensor.shape.empty()) {
      header.refuse(fmt::format("tensor {} has the absurd shape [{}]", name, fmt::join(tensor.shape, ", ")));
    }
    if (tensor.shape.back() % format_of(type).weights != 0) {
      header.refuse(fmt::format("tensor {} has rows of {}, which are not whole {} blocks", name, tensor.shape.back(),
                                name_of(type)));
    }
    const uint64_t size = bytes_for(type, static_cast<size_t>(weights));
    if (tensor.offset + size > content.size()) {
      header.refuse(fmt::format("it is truncated: it has {} bytes, and tensor {} needs {}", content.size(), name,
                                tensor.offset + size));
    }
    const StoredTensor stored{header.origin(), name_of(type), tensor.shape, content.subspan(tensor.offset, size)};
    if (!tensors.emplace(tensor.name, stored).second)
      header.refuse(fmt::format("tensor {} is also in another part", name));
  }
}

Model open_gguf_documents(const Path& path) {
  const std::vector<Path> parts = find_parts(path);
  Model model{.name = parts.front().stem(), .path = parts.front()};
  if (parts.size() > 1) model.name.resize(model.name.size() - std::string_view("-00001-of-00002").size());
  model.documents[gguf_document] = text_of(map_part(parts.front(), model).bytes());
  return model;
}

Model open_gguf_model_or_head(const Path& path, std::string_view activation) {
  Model model = open_gguf_documents(path);
  const GgufHeader header(model.files.front()->bytes(), model.path);
  model.documents[gguf_document] = text_of(header.bytes());  // a pack carries this, and must not carry the tensors
  const std::vector<Path> parts = find_parts(path);
  StoredTensors tensors;
  size_t count = 0;  // with those that are skipped
  for (size_t index = 0; index < parts.size(); ++index) {
    const GgufHeader part = index == 0 ? header : map_part(parts[index], model);
    if (parts.size() > 1 && (part.number("split.no") != index || part.number("split.count") != parts.size())) {
      part.refuse(fmt::format("it is not part {} of {}", index + 1, parts.size()), "download all the parts again");
    }
    add_gguf_tensors(part, model.files.back()->bytes(), tensors);
    count += part.tensors().size();
  }
  if (const auto expected = header.number("split.tensors.count"); parts.size() > 1 && expected != count) {
    header.refuse(fmt::format("its parts hold {} tensors, and should hold {}", count, expected.value_or(0)),
                  "download all the parts again, from one revision");
  }
  if (count == 0)
    header.refuse("it holds no weights", "give a whole model; a vocabulary serves only `hotrow tokenize`");
  if (header.is_powerinfer() && !activation.empty()) {
    throw UsageError(fmt::format("{} is a PowerInfer file, whose activation is known", path.string()),
                     "leave out --activation");
  }

  TensorStore store(std::move(tensors), model.path, "download the file again, or convert the model again");
  model.documents["config.json"] = model.own(gguf_config_json(header, store, activation));
  model.config = read_config(model);
  describe_text(header, model);
  take_weights(store, header.is_powerinfer() ? SourceKind::powerinfer : SourceKind::gguf, "", model);
  for (Layer& layer : model.layers) {
    if (layer.neurons) layer.neurons->threshold = sparse_threshold(header);
  }
  return model;
}

Model open_gguf_model(const Path& path, std::string_view activation) {
  Model model = open_gguf_model_or_head(path, activation);
  if (model.layers.empty() || model.config.is_assistant()) refuse_head_as_model(path);
  return model;
}

}  // namespace hotrow

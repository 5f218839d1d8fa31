#include "runtime/files/packed_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/function_ref.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

constexpr std::string_view document_prefix = "file/";

struct LayerHeader {
  float sink_norm = 0;
  uint32_t router_type = 0;  // a Scalar
};

struct ModelHeader {
  uint64_t source_fingerprint = 0;
  double threshold = 0;
  double kl = 0;
  double bits_read_per_weight = 0;
  uint64_t prefill_merges_planes = 0;
};

std::string layer_section(size_t layer, std::string_view part) { return fmt::format("{}/{}", layer, part); }

std::vector<float> read_floats(const Container& container, std::string_view name, size_t count) {
  const auto values = container.array<float>(name, count);
  return {values.begin(), values.end()};
}

// `plausible` vouches for the header before any size is computed from it.
template <class Header>
auto open_packed(const Container& container, std::string_view name, FunctionRef<bool(const Header&)> plausible) {
  const Bytes bytes = container.section(name);
  Header header;
  container.require(bytes.size() >= sizeof header, name);
  std::memcpy(&header, bytes.data(), sizeof header);
  container.require(plausible(header) && section_size(header) == bytes.size(), name);
  return lay_out(header, bytes.data());
}

PackedMatrix open_matrix(const Container& container, const std::string& name, size_t inputs, size_t outputs) {
  const PackedMatrix matrix = open_packed<PackedMatrix::Header>(container, name, [&](const auto& header) {
    return header.inputs == inputs && header.outputs == outputs && header.exact_rows < inputs &&
           header.exact_rows <= PackedMatrix::max_exact_rows && header.fine_rows <= inputs - header.exact_rows &&
           header.typical_energy >= 0 && header.use_frequency >= 0;
  });
  for (const std::span<const uint16_t> indices : {matrix.row_input, matrix.exact_input}) {
    container.require(std::all_of(indices.begin(), indices.end(), [&](size_t input) { return input < inputs; }), name);
  }
  return matrix;
}

using SectionSink = FunctionRef<void(std::string_view name, Bytes content)>;

void list_layer_vectors(const Layer& layer, size_t index, SectionSink add) {
  const LayerHeader header{layer.sink_norm, static_cast<uint32_t>(layer.router.type)};
  add(layer_section(index, "header"), std::as_bytes(std::span(&header, 1)));
  add(layer_section(index, "attention_norm"), std::as_bytes(std::span(layer.attention_norm)));
  add(layer_section(index, "ffn_norm"), std::as_bytes(std::span(layer.ffn_norm)));
  if (layer.router.data != nullptr) add(layer_section(index, "router"), {layer.router.data, bytes_in(layer.router)});
}

void list_model_description(const Model& model, SectionSink add) {
  const Packing packing = model.packing.value_or(Packing());
  const ModelHeader header{packing.source_fingerprint, packing.threshold, packing.kl, packing.bits_read_per_weight,
                           static_cast<uint64_t>(packing.prefill_merges_planes)};
  add("header", std::as_bytes(std::span(&header, 1)));
  add("name", bytes_of(model.name));
  add("final_norm", std::as_bytes(std::span(model.final_norm)));
  for (const auto& [name, text] : model.documents) add(std::string(document_prefix) + name, bytes_of(text));
}

}  // namespace

std::string matrix_section(size_t layer, Role role, size_t expert) {
  return layer_section(layer, fmt::format("{}/{}", role_names.at(static_cast<size_t>(role)), expert));
}

Layer open_packed_layer(const Container& container, const ModelConfig& config, size_t index) {
  const LayerHeader header = container.array<LayerHeader>(layer_section(index, "header"), 1)[0];
  Layer layer{.attention_norm = read_floats(container, layer_section(index, "attention_norm"), config.width),
              .ffn_norm = read_floats(container, layer_section(index, "ffn_norm"), config.width),
              .sink_norm = header.sink_norm};
  if (config.has_router()) {
    const std::string name = layer_section(index, "router");
    container.require(header.router_type <= static_cast<uint32_t>(Scalar::bf16), name);
    layer.router = {nullptr, static_cast<Scalar>(header.router_type), config.experts, config.width};
    layer.router.data = container.array<std::byte>(name, bytes_in(layer.router)).data();
  }
  for (const Role role : roles) {
    for (size_t expert = 0; expert < config.matrices(role); ++expert) {
      layer.matrices[role].emplace_back(
          open_matrix(container, matrix_section(index, role, expert), config.inputs(role), config.outputs(role)));
    }
  }
  return layer;
}

void open_packed_vocabulary(const Container& container, Model& model) {
  const auto open = [&](std::string_view name) {
    return open_packed<PackedVocabulary::Header>(container, name, [&](const auto& header) {
      return header.tokens == model.config.vocabulary && header.width == model.config.width;
    });
  };
  model.config.tied_head = !container.sections().contains(head_section);
  model.embedding = open(embedding_section);
  model.head = model.config.tied_head ? model.embedding : open(head_section);
}

Model open_packed_documents(const Container& container) {
  Model model{.name = std::string(text_of(container.section("name"))),
              .path = container.file()->path(),
              .files = {container.file()}};
  for (const auto& [name, content] : container.sections()) {
    if (name.starts_with(document_prefix)) model.documents[name.substr(document_prefix.size())] = text_of(content);
  }
  return model;
}

Model open_packed_model(const Container& container) {
  Model model = open_packed_documents(container);
  model.config = read_config(model);
  const ModelHeader header = container.array<ModelHeader>("header", 1)[0];
  container.require(header.threshold >= 0 && header.threshold < 1e6, "header");
  model.packing = {header.source_fingerprint, static_cast<float>(header.threshold), header.kl,
                   header.bits_read_per_weight, header.prefill_merges_planes != 0};
  model.final_norm = read_floats(container, "final_norm", model.config.width);
  open_packed_vocabulary(container, model);
  for (size_t layer = 0; layer < model.config.layers; ++layer) {
    model.layers.push_back(open_packed_layer(container, model.config, layer));
  }
  return model;
}

void write_layer_vectors(ContainerWriter& writer, const Layer& layer, size_t index) {
  list_layer_vectors(layer, index, [&](std::string_view name, Bytes content) { writer.add(name, content); });
}

void write_model_description(ContainerWriter& writer, const Model& model) {
  list_model_description(model, [&](std::string_view name, Bytes content) { writer.add(name, content); });
}

uint64_t packed_file_size(const Model& model) {
  uint64_t size = ContainerWriter::stored_size(0);  // the preamble
  const auto count = [&](std::string_view, Bytes content) { size += ContainerWriter::stored_size(content.size()); };
  list_model_description(model, count);
  size += (model.config.tied_head ? 1 : 2) *
          ContainerWriter::stored_size(section_size(std::get<PackedVocabulary>(model.embedding).header));
  for (size_t index = 0; index < model.layers.size(); ++index) {
    list_layer_vectors(model.layers[index], index, count);
    for (const std::vector<Matrix>& matrices : model.layers[index].matrices) {
      for (const Matrix& matrix : matrices) {
        size += ContainerWriter::stored_size(section_size(std::get<PackedMatrix>(matrix).header));
      }
    }
  }
  return size;
}

}  // namespace hotrow

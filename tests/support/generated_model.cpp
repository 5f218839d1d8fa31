#include "tests/support/generated_model.h"

#include "runtime/base/error.h"
#include "runtime/loading/packed_file.h"

namespace hotrow::test {

TinyShape shape_named(std::string_view name) {
  const TinyShape small{.width = 256, .neurons = 512, .heads = 4, .head_size = 64, .vocabulary = 512};
  TinyShape small_moe = small;
  small_moe.neurons = 256;
  small_moe.experts = 8;
  small_moe.experts_used = 2;
  small_moe.delta_heads = 2;
  small_moe.delta_size = 64;
  const std::map<std::string_view, TinyShape> shapes = {
      {"8b", shape_8b},   {"9b", shape_9b}, {"32b", shape_32b},      {"35b-a3b", shape_35b_a3b},
      {"70b", shape_70b}, {"small", small}, {"small-moe", small_moe}};
  if (const auto found = shapes.find(name); found != shapes.end()) return found->second;
  std::string known;
  for (const auto& shape : shapes) known += " " + std::string(shape.first);
  throw Error("no shape is called " + std::string(name), "use one of" + known);
}

void GeneratedModel::write(const Path& path) const {
  const std::string tokenizer = tiny_tokenizer();
  Model described = model();
  described.documents["tokenizer.json"] = tokenizer;
  ContainerWriter writer(path);
  write_model_description(writer, described);
  for (const LayerSpec& layer : described.config.specs) {
    write_layer_vectors(writer, described.layers[layer.index], layer.index);
    for (const ProductSpec& product : layer.products) {
      for (size_t expert = 0; expert < product.matrices; ++expert)
        writer.add(matrix_section(product, expert), section(product, expert));
    }
  }
  writer.add(embedding_section, embedding());
  if (!described.config.tied_head) writer.add(head_section, head());
  writer.finish();
}

}  // namespace hotrow::test

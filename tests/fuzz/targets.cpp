#include "tests/fuzz/targets.h"

#include <zip.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <map>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"
#include "runtime/formats/torch_tensor.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/model_folder.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"
#include "runtime/model/end_tokens.h"
#include "runtime/model/tensors.h"
#include "runtime/tokenizer/gguf_tokenizer.h"
#include "runtime/tokenizer/text_stream.h"
#include "runtime/tokenizer/utf8.h"
#include "tests/fuzz/chat_targets.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

using Files = std::vector<std::string_view>;

Files split_files(std::string_view input) {
  Files files;
  for (size_t end = 0; (end = input.find(file_separator)) != input.npos;) {
    files.push_back(input.substr(0, end));
    input.remove_prefix(end + file_separator.size());
  }
  files.push_back(input);
  return files;
}

// A block of exactly this size, so that AddressSanitizer sees a read past its end.
std::vector<std::byte> copy_of(std::string_view content) {
  return {bytes_of(content).begin(), bytes_of(content).end()};
}

void use_tokenizer(const Tokenizer& tokenizer) {
  for (const bool special : {false, true}) {
    TextStream stream(tokenizer, true);
    std::string text;
    for (const Token token :
         tokenizer.encode("<s>The  quick's 1234,\r\n\te\u0301 中🙂 <|end|> a</s>", {special, special})) {
      require(tokenizer.has_token(token), "encoding gave an id that has no token");
      text += stream.push(token);
    }
    require(valid_utf8_length(text) == text.size(), "decoding gave invalid UTF-8");
  }
}

// tokenizer.json; or vocab.json, merges.txt and tokenizer_config.json.
void fuzz_tokenizer(const Files& files) {
  use_tokenizer(files.size() < 3 ? Tokenizer::from_json(files[0], "tokenizer.json")
                                 : Tokenizer::from_vocabulary_files(files[0], files[1], files[2], "folder"));
}

// An uncompressed zip file, which holds each of `entries` under its name.
std::string make_zip(const std::map<std::string, std::string_view>& entries) {
  zip_source_t* buffer = zip_source_buffer_create(nullptr, 0, 0, nullptr);
  zip_t* zip = zip_open_from_source(buffer, ZIP_TRUNCATE, nullptr);
  zip_source_keep(buffer);
  for (const auto& [name, content] : entries) {
    const auto index = zip_file_add(zip, name.c_str(), zip_source_buffer(zip, content.data(), content.size(), 0), 0);
    zip_set_file_compression(zip, index, ZIP_CM_STORE, 0);
  }
  zip_stat_t status;
  require(zip_close(zip) == 0 && zip_source_stat(buffer, &status) == 0 && zip_source_open(buffer) == 0, "zip failed");
  std::string bytes(status.size, '\0');
  zip_source_read(buffer, bytes.data(), bytes.size());
  zip_source_free(buffer);
  return bytes;
}

// A file of torch.save; or its pickle and its storage, which get an archive with the right CRCs.
void fuzz_torch(const Files& files) {
  const auto content =
      copy_of(files.size() < 2 ? files[0] : make_zip({{"a/data.pkl", files[0]}, {"a/data/0", files[1]}}));
  for (const float value : parse_torch_vector(content, "a.pt")) require(std::isfinite(value), "a count is not finite");
}

// Replaces the content of a temporary folder, which it returns. An empty file is left out, unless it is the first.
Path write_files(const Files& files, const std::vector<const char*>& names) {
  static const TemporaryFolder folder;
  static const std::string weights(256 * KiB, '\x3C');
  for (const auto& entry : std::filesystem::directory_iterator(folder.path())) remove(entry.path());
  for (size_t i = 0; i < std::min(files.size(), names.size()); ++i) {
    if (i > 0 && files[i].empty()) continue;
    std::ofstream out(folder.path() / names[i], std::ios::binary);
    const bool marked = files[i].ends_with(weights_marker);
    out << files[i].substr(0, files[i].size() - (marked ? weights_marker.size() : 0));
    if (marked) out << weights;
    require(out.flush().good(), "a temporary file could not be written");
  }
  return folder.path();
}

// AddressSanitizer does not know where a mapped file ends.
void require_in_file(const Model& model, Bytes view) {
  const auto holds = [&](const auto& file) {
    return std::less_equal<>()(file->bytes().data(), view.data()) &&
           std::less_equal<>()(view.data() + view.size(), file->bytes().data() + file->bytes().size());
  };
  require(std::any_of(model.files.begin(), model.files.end(), holds), "weights reach outside their file");
}

void use_weights(const Model& model, const DenseMatrix& weights) {
  DenseMatrix unscaled = weights;
  unscaled.scale = 1;
  if (unscaled.is_plain()) require_in_file(model, {weights.data, bytes_in(weights)});
  std::vector<float> row(weights.inputs);
  read_weights(weights, weights.outputs - 1, 0, row.size(), row.data());
}

void use_matrix(const Model& model, const SourceMatrix& matrix, size_t inputs, size_t outputs) {
  require(matrix.outputs() == outputs, "a matrix has the wrong number of outputs");
  for (const SourceMatrix::Part& part : matrix.parts) {
    require(part.weights.inputs == inputs, "a matrix has the wrong number of inputs");
    require(part.bias.empty() || part.bias.size() == part.weights.outputs, "a bias has the wrong size");
    use_weights(model, part.weights);
  }
}

void use_matrix(const Model& model, const PackedMatrix& matrix, size_t inputs, size_t outputs) {
  require(matrix.header.inputs == inputs && matrix.length() >= outputs, "a packed matrix has the wrong shape");
  require_in_file(model, std::as_bytes(matrix.codes));
  const std::vector<float> x(inputs);
  for (size_t row = 0; row < matrix.rows(); ++row) {
    [[maybe_unused]] const volatile float coefficient = matrix.coefficient(row, x.data());
  }
}

void use_layer(const Model& model, const Layer& layer, const LayerSpec& spec) {
  for (const VectorTensor& tensor : tensor_registry().vectors) {
    require(layer.vectors[tensor.vector].size() == tensor.size(spec), "a vector has the wrong size");
  }
  for (const ProductSpec& product : spec.products) {
    if (layer.uses_neurons_for(product)) continue;
    require(layer.matrices[product].size() == product.matrices, "a layer has the wrong number of matrices");
    for (const Matrix& matrix : layer.matrices[product]) {
      std::visit([&](const auto& form) { use_matrix(model, form, product.inputs, product.outputs); }, matrix);
    }
  }
  for (const SideTensor& tensor : tensor_registry().side) {
    const DenseMatrix& matrix = tensor.of(layer);
    const auto [outputs, inputs] = tensor.shape(spec);
    require(inputs == 0 || (matrix.outputs == outputs && matrix.inputs == inputs), "a side matrix has the wrong shape");
    if (inputs > 0 && !tensor.by_head) use_weights(model, matrix);  // the loader may have copied the others
  }
  const std::array<Token, 3> tokens = {1, 7, static_cast<Token>(model.config.vocabulary - 1)};
  for (size_t head = 0; head < spec.ngrams.heads(); ++head) {
    use_weights(model, layer.ngram_table.row(spec.ngrams, tokens, head));
  }
  const AttentionSpec& attention = spec.attention();
  require(attention.indexer.heads == 0 || 2 * attention.rope_pairs <= attention.indexer.size,
          "RoPE is longer than a key");
  require(2 * attention.rope_pairs <= attention.head_size, "RoPE is longer than a head");
  require(attention.first_angle + 2 * attention.rope_pairs <= model.config.angle_count(), "RoPE has too few angles");
  if (!layer.neurons) return;
  use_matrix(model, layer.neurons->reduce, spec.width, layer.neurons->rank());
  use_matrix(model, layer.neurons->expand, layer.neurons->rank(), spec.all_neurons());
  use_matrix(model, layer.neurons->gate_up, spec.width, (spec.ffns.front().gated ? 2 : 1) * spec.all_neurons());
  use_weights(model, layer.neurons->down.weights);
}

// Checks what the kernels take on trust from a model that has opened.
void use_model(const Model& model) {
  const ModelConfig& config = model.config;
  for (size_t layer = 0; layer < config.layers; ++layer)
    use_layer(model, model.layers.at(layer), config.specs.at(layer));
  if (const std::optional<MtpBlock>& mtp = model.mtp) {
    use_weights(model, mtp->projection);
    for (size_t i = 0; i < mtp->specs.size(); ++i) use_layer(model, mtp->layers.at(i), mtp->specs[i]);
  }
  for (const auto* vocabulary : {&model.embedding, &model.head}) {
    if (const auto* dense = std::get_if<DenseMatrix>(vocabulary)) use_weights(model, *dense);
    if (const auto* packed = std::get_if<PackedVocabulary>(vocabulary))
      require_in_file(model, std::as_bytes(packed->codes));
  }
  for (const OuterTensor& tensor : tensor_registry().outer) {
    if (const DenseMatrix& matrix = model.*tensor.matrix; matrix.data != nullptr) use_weights(model, matrix);
  }

  std::vector<float> angles(config.angle_count());
  config.rope_angles(config.max_context - 1, true, angles.data());
  static const Tokenizer tokenizer =
      Tokenizer::from_vocabulary_files(R"({"a": 0, "<|endoftext|>": 1})", "", "", "model");
  end_tokens(model, tokenizer);
}

// One file, or the two parts of a split one.
void fuzz_gguf(const Files& files) {
  const auto content = copy_of(files[0]);
  const GgufHeader header(content, "m.gguf");
  Reporter silent;
  use_tokenizer(gguf_tokenizer(header, silent));
  using Names = std::vector<const char*>;
  const Names names = files.size() == 1 ? Names{"m.gguf"} : Names{"m-00001-of-00002.gguf", "m-00002-of-00002.gguf"};
  use_model(open_gguf_model(write_files(files, names) / names.front()));
}

void fuzz_folder(const Files& input) {
  Files files = input;
  std::string header;
  if (files.size() > 1 && files[1].ends_with(weights_marker) &&
      files[1].size() >= sizeof(uint64_t) + weights_marker.size()) {
    // A safetensors file starts with the length of its JSON, which mutations change.
    const uint64_t size = files[1].size() - sizeof size - weights_marker.size();
    header.assign(reinterpret_cast<const char*>(&size), sizeof size).append(files[1].substr(sizeof size));
    files[1] = header;
  }
  use_model(open_model_folder(write_files(files, {"config.json", "model.safetensors", "generation_config.json",
                                                  "model.safetensors.index.json", "a.safetensors", "b.safetensors"})));
}

// Gives a .hotrow file the size and the checksums that it should have (docs/format.md), so that mutations get in.
void seal(std::string& file) {
  enum { magic, version, file_size, sections, index_checksum, fields };
  std::array<uint64_t, fields> preamble{};
  if (file.size() < sizeof preamble) return;
  std::memcpy(preamble.data(), file.data(), sizeof preamble);
  const size_t index =
      file.size() - std::min(preamble[sections], file.size() / sizeof(SectionEntry)) * sizeof(SectionEntry);
  for (size_t at = index; at < file.size(); at += sizeof(SectionEntry)) {
    SectionEntry entry;
    std::memcpy(&entry, &file[at], sizeof entry);
    if (entry.offset <= file.size())
      entry.checksum = hash_bytes(bytes_of(std::string_view(file).substr(entry.offset, entry.size)));
    std::memcpy(&file[at], &entry, sizeof entry);
  }
  preamble[file_size] = file.size();
  preamble[index_checksum] = hash_bytes(bytes_of(file).subspan(index));
  std::memcpy(file.data(), preamble.data(), sizeof preamble);
}

// A .hotrow file, which is sealed unless a second file follows.
void fuzz_packed(const Files& files) {
  std::string content(files[0]);
  if (files.size() == 1) seal(content);
  const Container container(write_files({content}, {"m.hotrow"}) / "m.hotrow");
  container.verify(1, true);
  const Model model = open_packed_model(container);
  use_model(model);
  use_tokenizer(read_tokenizer(model));
}

}  // namespace

std::string run_fuzz_target(std::string_view name, std::string_view input) {
  static const std::map<std::string_view, void (*)(const Files&)> targets = {
      {"gguf", fuzz_gguf},   {"folder", fuzz_folder},     {"packed", fuzz_packed}, {"tokenizer", fuzz_tokenizer},
      {"torch", fuzz_torch}, {"template", fuzz_template}, {"schema", fuzz_schema}, {"chat", fuzz_chat},
      {"gbnf", fuzz_gbnf},   {"request", fuzz_request}};
  require(targets.contains(name), "there is no such fuzz target");
  try {
    targets.at(name)(split_files(input));
    return "";
  } catch (const Error& error) {
    require(!error.fix().empty(), "an Error has no fix");
    return error.what();
  }
}

}  // namespace hotrow::test

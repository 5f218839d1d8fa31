#include "runtime/loading/model_folder.h"

#include <doctest/doctest.h>

#include "runtime/base/units.h"
#include "runtime/formats/safetensors.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

std::string safetensors(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string one_tensor(const std::string& offsets) {
  return safetensors(R"({"__metadata__": {}, "a": {"dtype": "F16", "shape": [2], "data_offsets": )" + offsets + "}}",
                     "012345");
}

TEST_CASE("a tensor is a view of its bytes") {
  const std::string file = one_tensor("[2, 6]");
  const StoredTensors tensors = parse_safetensors(bytes_of(file), "a.safetensors");
  CHECK(tensors.size() == 1);
  CHECK(std::string(text_of(tensors.at("a").data)) == "2345");
}

TEST_CASE("a damaged safetensors file is refused with its name and the cause") {
  const std::pair<std::string, const char*> cases[] = {
      {"", "truncated"},
      {one_tensor("[0, 4]").substr(0, 20), "truncated"},
      {one_tensor("[0, 7]"), "truncated"},
      {one_tensor("[0, 18446744073709551615]"), "truncated"},
      {one_tensor("[4, 0]"), "ends before it starts"},
      {one_tensor("[0, 1e30]"), "must be natural numbers"},
      {one_tensor("[0]"), "invalid JSON"},
      {safetensors("[]", ""), "invalid JSON"},
      {"<html>Not found</html>", "not a safetensors file"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
  };
  for (const auto& bad : cases) {
    const std::string error = error_of([&] { parse_safetensors(bytes_of(bad.first), "a.safetensors"); });
    CHECK_MESSAGE(error.starts_with("a.safetensors"), error);
    CHECK_MESSAGE(contains(error, bad.second), error);
  }
}

TEST_CASE("an index gives each shard once, and none outside its folder") {
  CHECK(parse_shard_index(R"({"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}})", "index").size() == 1);
  CHECK(contains(error_of([] { parse_shard_index(R"({"weight_map": {"a": "../1.safetensors"}})", "index"); }),
                 "invalid shard"));
  const std::string long_name = R"({"weight_map": {"a": ")" + std::string(300, 'a') + R"(.safetensors"}})";
  CHECK(contains(error_of([&] { parse_shard_index(long_name, "index"); }), "invalid shard"));
  CHECK(contains(error_of([] { parse_shard_index(R"({"weight_map": {}})", "index"); }), "no shards"));
}

TEST_CASE("weights that do not fit the config are refused with the tensor's name") {
  const struct {
    std::string file, from, to, cause;
  } cases[] = {
      {"config.json", "\"intermediate_size\":150", "\"intermediate_size\":151",
       "gate_proj.weight: expected shape [151, 72], found [150, 72]"},
      {"config.json", "layers\":2", "layers\":3", "model.layers.2.input_layernorm.weight is missing"},
      {"config.json", "layers\":2", "layers\":1", "is not part of this architecture"},
      {"model.safetensors", "\"BF16\"", "\"BOOL\"", "lm_head.weight has type BOOL"},
      {"model.safetensors", "\"BF16\"", "\"Q4_0\"", "lm_head.weight has type Q4_0"},
      {"model.safetensors", "\"BF16\"", " \"F32\"", "lm_head.weight: its shape needs"},
  };
  for (const auto& bad : cases) {
    const TemporaryFolder folder;
    write_tiny_model(folder.path(), {});
    std::string content = read_file(folder.path() / bad.file, MiB);
    content.replace(content.find(bad.from), bad.from.size(), bad.to);
    write_file_atomically(folder.path() / bad.file, bytes_of(content));
    const std::string error = error_of([&] { open_model_folder(folder.path()); });
    CHECK_MESSAGE(contains(error, bad.cause), error);
  }
}

}  // namespace
}  // namespace hotrow::test

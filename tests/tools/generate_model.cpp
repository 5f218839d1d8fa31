// Writes a model of Llama 3 8B's shape with random weights, for benchmarks on a machine with no network: a pack, or,
// if the name ends in .gguf, a file with Q4_K_M's types.
#include "tests/support/generated_model.h"
#include "tests/support/stored_model.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow;
  using enum WeightType;
  return test::run_tool(argc, argv, 1, "OUTPUT.hotrow|OUTPUT.gguf", [](const auto& arguments) {
    constexpr test::GeneratedPacking usual{.fine_share = 0.25, .lambda = 0.008F};  // about as in a real default pack
    if (!arguments[0].ends_with(".gguf")) return test::GeneratedModel(test::shape_8b, usual).write(arguments[0]);
    test::write_stored_model(arguments[0], test::shape_8b, {{q4_k, q6_k, q4_k, q4_k, q4_k}});
  });
}

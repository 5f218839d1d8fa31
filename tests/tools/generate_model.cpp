// Writes a model with random weights, for benchmarks on a machine with no network: a pack, or, if the name ends in
// .gguf, a file with Q4_K_M's types that llama.cpp runs too. LAYERS is 0 for all of them.
#include "tests/support/generated_model.h"
#include "tests/support/stored_model.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow::test;
  return run_tool(argc, argv, 3, "SHAPE LAYERS OUTPUT.hotrow|OUTPUT.gguf", [](const auto& arguments) {
    TinyShape shape = shape_named(arguments[0]);
    if (const size_t layers = std::stoul(arguments[1]); layers > 0) shape.layers = layers;
    if (arguments[2].ends_with(".gguf")) return write_stored_model(arguments[2], shape, {.q4_k_m = true});
    GeneratedModel(shape, usual_packing).write(arguments[2]);
  });
}

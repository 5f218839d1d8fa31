// Writes a .hotrow file of Llama 3 8B's shape with random weights, for benchmarks on a machine with no network.
#include "tests/support/generated_model.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow::test;
  return run_tool(argc, argv, 1, "OUTPUT.hotrow",
                  [](const auto& arguments) { GeneratedModel(shape_8b, {}).write(arguments[0]); });
}

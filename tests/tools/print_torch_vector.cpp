// Prints the tensor in a file of torch.save as a JSON array, as hotrow reads it.
#include <fmt/ranges.h>

#include "runtime/base/mapped_file.h"
#include "runtime/formats/torch_tensor.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow;
  return test::run_tool(argc, argv, 1, "FILE.pt", [](const auto& arguments) {
    const MappedFile file(arguments[0]);
    fmt::print("[{}]\n", fmt::join(parse_torch_vector(file.bytes(), arguments[0]), ", "));
  });
}

// Writes one tensor of a GGUF file as raw floats, for comparing with another reader's.
#include "runtime/base/mapped_file.h"
#include "runtime/loading/gguf_model.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow;
  return test::run_tool(argc, argv, 3, "FILE.gguf TENSOR OUTPUT", [](const auto& arguments) {
    const MappedFile file(arguments[0]);
    StoredTensors tensors;
    add_gguf_tensors({file.bytes(), arguments[0]}, file.bytes(), tensors);
    TensorStore store(tensors, arguments[0], "name one of the file's tensors");
    const DenseMatrix matrix = store.take(arguments[1], TensorStore::Shape(store.shape_of(arguments[1])));
    std::vector<float> values(matrix.outputs * matrix.inputs);
    to_floats(matrix.type, matrix.data, values.size(), values.data());
    write_file_atomically(arguments[2], std::as_bytes(std::span(values)));
  });
}

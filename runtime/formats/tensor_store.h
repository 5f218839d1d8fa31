#pragma once

#include <array>

#include "runtime/formats/safetensors.h"
#include "runtime/weights/dense.h"

namespace hotrow {

// Hands out each tensor once, so that those left at the end are the ones that the architecture does not explain.
// A name finds the tensor with or without ".weight". Shapes list the outermost axis first.
class TensorStore {
 public:
  using Shape = std::vector<size_t>;

  // `mismatch_fix` is the advice for a tensor that does not fit the model's description.
  TensorStore(StoredTensors tensors, std::string origin, std::string mismatch_fix);

  bool has(const std::string& name) const;
  // As the file spells it.
  std::string full_name(const std::string& name) const;
  const Shape& shape_of(const std::string& name) const;

  // All axes but the last become the matrix's outputs.
  DenseMatrix take(const std::string& name, const Shape& shape);
  // Likewise, but FP8 and int8 too, with the scales beside them. `block` is what config.json says of those, or zeros.
  DenseMatrix take_matrix(const std::string& name, const Shape& shape, std::array<size_t, 2> block);
  // MXFP4 from the two tensors NAME_blocks and NAME_scales.
  DenseMatrix take_split_fp4(const std::string& name, const Shape& shape);
  // With these, values that are not finite are an Error.
  DenseMatrix take_checked(const std::string& name, const Shape& shape, std::vector<float>& values);
  std::vector<float> take_floats(const std::string& name, const Shape& shape);
  // Of the type I64.
  std::vector<uint64_t> take_integers(const std::string& name, size_t count);

  // For what a file keeps elsewhere than in a tensor.
  void add(const std::string& name, StoredTensor tensor) { tensors_[name] = std::move(tensor); }
  // Replaces a matrix by two, with its first `rows` rows and the rest.
  void split(const std::string& name, size_t rows, const std::string& first, const std::string& rest);
  // For tensors that are explained, but not used.
  void discard_starting_with(const std::string& prefix);

  uint64_t bytes_left() const;
  [[noreturn]] void refuse(const std::string& problem) const;
  void require_all_taken() const;

 private:
  const StoredTensor& find(const std::string& name) const;
  StoredTensor extract(const std::string& name, const Shape& shape);

  StoredTensors tensors_;
  std::string origin_;
  std::string mismatch_fix_;
};

}  // namespace hotrow

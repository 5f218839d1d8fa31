#include "runtime/formats/tensor_store.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

constexpr auto damaged_fix = "download or copy the file again";

WeightType type_of(const std::string& name, const StoredTensor& tensor) {
  for (uint32_t type = 0; type < weight_types; ++type) {
    if (tensor.type == name_of(static_cast<WeightType>(type))) return static_cast<WeightType>(type);
  }
  throw Error(
      fmt::format("{}: tensor {} has type {}, which is not supported", tensor.file, name, printable(tensor.type)),
      "use the model's BF16, F16 or F32 weights");
}

void require_size(const std::string& name, const StoredTensor& tensor, size_t bytes) {
  if (bytes == tensor.data.size()) return;
  throw Error(fmt::format("{}: tensor {}: its shape needs {} bytes, but it has {}", tensor.file, name, bytes,
                          tensor.data.size()),
              damaged_fix);
}

size_t rows_of(const TensorStore::Shape& shape) {
  return std::reduce(shape.begin(), shape.end() - 1, size_t{1}, std::multiplies<>());
}

}  // namespace

TensorStore::TensorStore(StoredTensors tensors, std::string origin, std::string mismatch_fix)
    : tensors_(std::move(tensors)), origin_(std::move(origin)), mismatch_fix_(std::move(mismatch_fix)) {}

std::string TensorStore::full_name(const std::string& name) const {
  return tensors_.contains(name) || name.ends_with(".bias") ? name : name + ".weight";
}

bool TensorStore::has(const std::string& name) const { return tensors_.contains(full_name(name)); }

const StoredTensor& TensorStore::find(const std::string& name) const {
  if (has(name)) return tensors_.at(full_name(name));
  refuse(fmt::format("tensor {} is missing", full_name(name)));
}

const TensorStore::Shape& TensorStore::shape_of(const std::string& name) const { return find(name).shape; }

StoredTensor TensorStore::extract(const std::string& name, const Shape& shape) {
  if (const StoredTensor& tensor = find(name); tensor.shape != shape) {
    const auto shown = std::span(tensor.shape).first(std::min<size_t>(tensor.shape.size(), 8));
    throw Error(fmt::format("{}: tensor {}: expected shape [{}], found [{}]", tensor.file, full_name(name),
                            fmt::join(shape, ", "), fmt::join(shown, ", ")),
                mismatch_fix_);
  }
  return std::move(tensors_.extract(full_name(name)).mapped());
}

DenseMatrix TensorStore::take(const std::string& name, const Shape& shape) {
  const std::string full = full_name(name);
  const StoredTensor tensor = extract(name, shape);
  const DenseMatrix matrix{tensor.data.data(), type_of(full, tensor), rows_of(shape), shape.back()};
  require_size(full, tensor, bytes_in(matrix));
  return matrix;
}

DenseMatrix TensorStore::take_matrix(const std::string& name, const Shape& shape, std::array<size_t, 2> block) {
  const bool fp8 = find(name).type == "F8_E4M3";
  if ((!fp8 && find(name).type != "I8") || shape.size() != 2) return take(name, shape);
  const std::string full = full_name(name),
                    scale_name = full + (has(full + "_scale_inv") ? "_scale_inv" : "_scale");  // both multiply
  const StoredTensor weights = extract(name, shape);
  require_size(full, weights, shape[0] * shape[1]);
  if (!has(scale_name)) refuse(fmt::format("tensor {} is missing", scale_name));

  Shape scale_shape = shape_of(scale_name);
  if (scale_shape.empty()) tensors_.at(scale_name).shape = scale_shape = {1};
  const Shape by_block =
      block[0] > 0 ? Shape{divide_up(shape[0], block[0]), divide_up(shape[1], block[1])} : Shape{shape[0], 1};
  if (block[0] == 0 || scale_shape != by_block) {
    const bool single = scale_shape == Shape{1} || scale_shape == Shape{1, 1};
    if (!single && scale_shape != Shape{shape[0]} && scale_shape != Shape{shape[0], 1})
      scale_shape = by_block;  // for the error
    block = {single ? shape[0] : 1, shape[1]};
  }
  std::vector<float> values;
  const DenseMatrix scales = take_checked(scale_name, scale_shape, values);
  // The scales of activations serve only arithmetic in 8 bits. Zero points must all be zero.
  for (const char* unused : {".input_scale", ".input_zero_point", ".activation_scale"}) tensors_.erase(name + unused);
  if (const auto zeros = tensors_.extract(full + "_zero_point");
      zeros && std::ranges::any_of(zeros.mapped().data, [](std::byte b) { return b != std::byte{0}; })) {
    throw Error(fmt::format("{}: tensor {} is quantised asymmetrically, which is not supported", weights.file, full),
                "use a symmetric copy of the model");
  }
  return {.data = weights.data.data(),
          .outputs = shape[0],
          .inputs = shape[1],
          .bytes = {fp8, scales.data, scales.type, block[0], block[1], divide_up(shape[1], block[1])}};
}

DenseMatrix TensorStore::take_split_fp4(const std::string& name, const Shape& shape) {
  DenseMatrix matrix{nullptr, WeightType::mxfp4, rows_of(shape), shape.back()};
  if (matrix.inputs % 32 != 0) {
    refuse(fmt::format("tensor {}: rows of {} are not whole MXFP4 blocks", name, matrix.inputs));
  }
  Shape blocks = shape;
  blocks.back() /= 32;
  const StoredTensor exponents = extract(name + "_scales", blocks);
  blocks.push_back(16);
  const StoredTensor codes = extract(name + "_blocks", blocks);
  require_size(name + "_scales", exponents, matrix.outputs * matrix.inputs / 32);
  require_size(name + "_blocks", codes, matrix.outputs * matrix.inputs / 2);
  matrix.data = codes.data.data();
  matrix.exponents = exponents.data.data();
  return matrix;
}

DenseMatrix TensorStore::take_checked(const std::string& name, const Shape& shape, std::vector<float>& values) {
  const std::string full = full_name(name), file = find(name).file;
  const DenseMatrix matrix = take(name, shape);
  values.resize(matrix.outputs * matrix.inputs);
  to_floats(matrix.type, matrix.data, values.size(), values.data());
  if (std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); })) return matrix;
  throw Error(fmt::format("{}: tensor {} holds NaN or infinite weights", file, full), damaged_fix);
}

std::vector<float> TensorStore::take_floats(const std::string& name, const Shape& shape) {
  std::vector<float> values;
  take_checked(name, shape, values);
  return values;
}

std::vector<uint64_t> TensorStore::take_integers(const std::string& name, size_t count) {
  const StoredTensor tensor = extract(name, {count});
  if (tensor.type != "I64")
    refuse(fmt::format("tensor {} has type {}, and should have I64", name, printable(tensor.type)));
  std::vector<uint64_t> values(count);
  require_size(name, tensor, count * sizeof(uint64_t));
  std::ranges::copy(tensor.data, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

void TensorStore::split(const std::string& name, size_t rows, const std::string& first, const std::string& rest) {
  const Shape shape = shape_of(name);
  if (shape.size() != 2 || shape[0] <= rows)
    refuse(fmt::format("tensor {} should have over {} rows", full_name(name), rows));
  const StoredTensor whole = extract(name, shape);
  const size_t bytes = whole.data.size() / shape[0] * rows;
  add(first, {whole.file, whole.type, {rows, shape[1]}, whole.data.first(bytes)});
  add(rest, {whole.file, whole.type, {shape[0] - rows, shape[1]}, whole.data.subspan(bytes)});
}

void TensorStore::discard_starting_with(const std::string& prefix) {
  auto tensor = tensors_.lower_bound(prefix);
  while (tensor != tensors_.end() && tensor->first.starts_with(prefix)) tensor = tensors_.erase(tensor);
}

uint64_t TensorStore::bytes_left() const {
  uint64_t bytes = 0;
  for (const auto& entry : tensors_) bytes += entry.second.data.size();
  return bytes;
}

void TensorStore::refuse(const std::string& problem) const {
  throw Error(fmt::format("{}: {}", origin_, problem), mismatch_fix_);
}

void TensorStore::require_all_taken() const {
  if (tensors_.empty()) return;
  const auto& [name, tensor] = *tensors_.begin();
  throw Error(fmt::format("{}: tensor {} is not part of this architecture", tensor.file, printable(name)),
              mismatch_fix_);
}

}  // namespace hotrow

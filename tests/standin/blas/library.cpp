// A stand-in cuBLASLt. It takes only what the manual promises for the stand-in driver's generation, and multiplies on
// the CPU when the stream gets there. See docs/standin.md.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "gpu/blas/api.h"
#include "runtime/model/activation.h"
#include "runtime/weights/fp8.h"
#include "runtime/weights/scalar.h"
#include "tests/standin/cost.h"

namespace hotrow::standin {

using namespace gpu::lt;

#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))
#define STANDIN_DECLARE_CALL(name, ...) STANDIN_EXPORT int name(__VA_ARGS__);
HOTROW_BLAS_CALLS(STANDIN_DECLARE_CALL)

namespace {

constexpr int execution_failed = 13;
constexpr size_t split_workspace = 4096;

// What the words of an Algorithm hold. The library's version is one, so that another version's is refused.
enum Word { version_word, id_word, tile_word, split_word, reduction_word };
// The heuristic's order. The last is the fastest, and gives a wrong sum in every other column.
enum Id : uint64_t { slow, fast, wrong, id_count };

// Every handle is one of these.
struct Object {
  int type = 0;  // a layout's, or a description's compute type
  int scale_type = 0;
  uint64_t rows = 0, columns = 0, stride = 0;
  std::map<int, uint64_t> attributes;

  uint64_t operator[](int attribute) const { return attributes.contains(attribute) ? attributes.at(attribute) : 0; }
  template <class T>
  const T* pointer(int attribute) const {
    return reinterpret_cast<const T*>((*this)[attribute]);
  }
};
Object& object(Handle handle) { return *static_cast<Object*>(handle); }

int create(Handle* handle, Object made) {
  *handle = new Object(std::move(made));
  control().count_library_handles(1);
  return success;
}

int destroy(Handle handle) {
  delete &object(handle);
  control().count_library_handles(-1);
  return success;
}

int set_attribute(Handle handle, int attribute, const void* value, size_t size, size_t expected_size) {
  if (size != expected_size) return invalid_value;
  std::memcpy(&(object(handle).attributes[attribute] = 0), value, size);
  return success;
}

size_t size_of(int type) {
  return type == type_i8 || type == type_e4m3 ? 1 : type == type_f16 || type == type_bf16 ? 2 : 4;
}

struct Product {
  Object description, a, b, d;

  uint64_t epilogue() const { return description[desc_epilogue] & ~uint64_t{epilogue_default}; }
  bool outer_scales() const { return description[desc_a_scale_mode] == scale_outer_vectors; }
  size_t alignment() const { return a.type == type_i8 ? 4 : a.type == type_e4m3 ? 16 : 2; }

  // Layouts other than TN, and outputs narrower than 32 bits, are left out although the library has some.
  int status() const {
    const int sm = control().settings().sm;
    if (description[desc_transpose_a] != transposed || description[desc_transpose_b] != 0) return not_supported;
    if (a.rows != b.rows || a.columns != d.rows || b.columns != d.columns) return invalid_value;
    const bool scaled = description[desc_a_scale] != 0 || description[desc_b_scale] != 0 || outer_scales();
    if (scaled && a.type != type_e4m3) return invalid_value;
    const bool integers = a.type == type_i8;
    const int sum_type = integers ? type_i32 : type_f32;
    if (a.type != b.type || d.type != sum_type || description.scale_type != sum_type ||
        description.type != (integers ? compute_i32 : compute_f32)) {
      return not_supported;
    }
    const int least_sm = integers ? 61 : a.type == type_e4m3 ? 89 : a.type == type_bf16 ? 80 : 53;
    if (sm < least_sm || size_of(a.type) == 4 || (integers && epilogue() != 0)) return not_supported;
    const uint64_t activation = epilogue() & ~uint64_t{epilogue_bias};
    if (activation != 0 && activation != epilogue_relu && activation != epilogue_gelu) return not_supported;
    if (description[desc_a_scale_mode] != description[desc_b_scale_mode] || (outer_scales() && sm != 90))
      return not_supported;
    // Which activations FP8 takes is not documented, so one is refused to make callers ask.
    if (a.type == type_e4m3 && activation == epilogue_gelu) return not_supported;
    const uint64_t multiple = alignment() / size_of(a.type);
    for (const uint64_t size : {a.rows, a.columns, a.stride, b.stride, a.type == type_e4m3 ? 4 * d.stride : d.stride}) {
      if (size % multiple != 0) return not_supported;
    }
    return success;
  }

  int status_with(const Algorithm& algorithm) const {
    const uint64_t* words = algorithm.data;
    if (words[version_word] != control().settings().library_version || words[id_word] >= id_count) return invalid_value;
    return words[split_word] > 1 && words[reduction_word] == 0 ? not_supported : status();
  }
};

Product product_of(Handle description, Handle a, Handle b, Handle d) {
  return {object(description), object(a), object(b), object(d)};
}

std::vector<float> widened(const Object& layout, const void* data) {
  std::vector<float> values(layout.columns * layout.rows);
  float table[256];
  for (int byte = 0; byte < 256; ++byte)
    table[byte] = layout.type == type_i8 ? static_cast<int8_t>(byte) : fp8_to_float(byte);
  for (size_t column = 0; column < layout.columns; ++column) {
    for (size_t i = 0, at = column * layout.stride; i < layout.rows; ++i, ++at) {
      values[column * layout.rows + i] = layout.type == type_f16    ? to_float(static_cast<const Half*>(data)[at])
                                         : layout.type == type_bf16 ? to_float(static_cast<const BFloat*>(data)[at])
                                                                    : table[static_cast<const uint8_t*>(data)[at]];
    }
  }
  return values;
}

double dot(const float* a, const float* b, size_t count) {
  double total = 0;
  for (size_t first = 0; first < count; first += 1024) {  // so short that int8's products add up exactly
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = first; i < std::min(count, first + 1024); ++i) sum += a[i] * b[i];
    total += sum;
  }
  return total;
}

void multiply(const Product& product, const void* a_data, const void* b_data, void* out, bool spoil) {
  const Object& description = product.description;
  const std::vector<float> a = widened(product.a, a_data), b = widened(product.b, b_data);
  const size_t k = product.a.rows;
  for (size_t m = 0; m < product.d.rows; ++m) {
    for (size_t n = 0; n < product.d.columns; ++n) {
      double sum = dot(&a[m * k], &b[n * k], spoil && n % 2 == 1 ? k / 2 : k);
      if (product.a.type == type_i8) {
        static_cast<int32_t*>(out)[n * product.d.stride + m] = static_cast<int32_t>(sum);
        continue;
      }
      if (const auto* scales = description.pointer<float>(desc_a_scale)) sum *= scales[product.outer_scales() ? m : 0];
      if (const auto* scales = description.pointer<float>(desc_b_scale)) sum *= scales[product.outer_scales() ? n : 0];
      if ((product.epilogue() & epilogue_bias) != 0) {
        sum += product.a.type == type_e4m3 ? to_float(description.pointer<BFloat>(desc_bias)[m])
                                           : description.pointer<float>(desc_bias)[m];
      }
      auto value = static_cast<float>(sum);
      if ((product.epilogue() & epilogue_relu) != 0) value = NeuronRule{Activation::relu}(value, 1);
      if ((product.epilogue() & epilogue_gelu) != 0) value = NeuronRule{Activation::gelu_tanh}(value, 1);
      static_cast<float*>(out)[n * product.d.stride + m] = value;
    }
  }
}

bool on_device(const void* pointer, size_t bytes, size_t alignment) {
  return reinterpret_cast<uintptr_t>(pointer) % alignment == 0 && control().is_device_memory(pointer, bytes);
}

bool on_device(const void* pointer, const Object& layout, size_t alignment) {
  return on_device(pointer, ((layout.columns - 1) * layout.stride + layout.rows) * size_of(layout.type), alignment);
}

}  // namespace

STANDIN_EXPORT size_t cublasLtGetVersion() { return control().settings().library_version; }

int cublasLtCreate(Handle* handle) { return create(handle, {}); }
int cublasLtDestroy(Handle handle) { return destroy(handle); }
int cublasLtMatmulDescCreate(Handle* handle, int compute, int scale) { return create(handle, {compute, scale}); }
int cublasLtMatmulDescDestroy(Handle handle) { return destroy(handle); }
int cublasLtMatmulPreferenceCreate(Handle* handle) { return create(handle, {}); }
int cublasLtMatmulPreferenceDestroy(Handle handle) { return destroy(handle); }
int cublasLtMatrixLayoutDestroy(Handle handle) { return destroy(handle); }

int cublasLtMatrixLayoutCreate(Handle* handle, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  if (rows == 0 || columns == 0 || stride < static_cast<int64_t>(rows)) return invalid_value;
  return create(handle, {type, 0, rows, columns, static_cast<uint64_t>(stride)});
}

int cublasLtMatmulDescSetAttribute(Handle handle, int attribute, const void* value, size_t size) {
  if (attribute >= desc_a_scale_mode && cublasLtGetVersion() < 120800) return invalid_value;
  return set_attribute(handle, attribute, value, size,
                       attribute == desc_bias || attribute == desc_a_scale || attribute == desc_b_scale ? 8 : 4);
}

int cublasLtMatmulPreferenceSetAttribute(Handle handle, int attribute, const void* value, size_t size) {
  return set_attribute(handle, attribute, value, size, attribute == preference_workspace ? 8 : 4);
}

int cublasLtMatmulAlgoGetHeuristic(Handle /*library*/, Handle description, Handle a, Handle b, Handle /*c*/, Handle d,
                                   Handle /*preference*/, int wanted, Heuristic* results, int* count) {
  *count = 0;
  if (const int status = product_of(description, a, b, d).status(); status != success) return status;
  for (; *count < std::min<int>(wanted, id_count); ++*count)
    results[*count] = {{{cublasLtGetVersion(), static_cast<uint64_t>(*count)}}};
  return success;
}

int cublasLtMatmulAlgoGetIds(Handle /*library*/, int /*compute*/, int /*scale*/, int /*a*/, int /*b*/, int /*c*/,
                             int /*d*/, int wanted, int* ids, int* count) {
  for (*count = 0; *count < std::min<int>(wanted, id_count); ++*count) ids[*count] = *count;
  return success;
}

int cublasLtMatmulAlgoInit(Handle /*library*/, int /*compute*/, int /*scale*/, int /*a*/, int /*b*/, int /*c*/,
                           int /*d*/, int id, Algorithm* algorithm) {
  *algorithm = {{cublasLtGetVersion(), static_cast<uint64_t>(id)}};
  return id >= 0 && id < int{id_count} ? success : not_supported;
}

// Only `fast` has settings: two tiles, and split-K with one kind of reduction.
int cublasLtMatmulAlgoCapGetAttribute(const Algorithm* algorithm, int attribute, void* out, size_t size,
                                      size_t* written) {
  const bool settings = algorithm->data[id_word] == fast;
  std::vector<uint32_t> values = {settings && attribute <= cap_reductions ? 1U : 0U};
  if (attribute == cap_tiles || attribute == cap_stages)
    values = settings && attribute == cap_tiles ? std::vector<uint32_t>{15, 20} : std::vector<uint32_t>();
  *written = values.size() * sizeof(uint32_t);
  if (size != 0 && size != *written) return invalid_value;
  if (size != 0) std::memcpy(out, values.data(), size);
  return success;
}

int cublasLtMatmulAlgoConfigSetAttribute(Algorithm* algorithm, int attribute, const void* value, size_t size) {
  if (size != sizeof(uint32_t) || attribute < config_tile || attribute > config_stages) return invalid_value;
  std::memcpy(&algorithm->data[tile_word + attribute - config_tile], value, size);
  return success;
}

int cublasLtMatmulAlgoCheck(Handle /*library*/, Handle description, Handle a, Handle b, Handle /*c*/, Handle d,
                            const Algorithm* algorithm, Heuristic* result) {
  result->workspace_bytes = algorithm->data[split_word] > 1 ? split_workspace * algorithm->data[split_word] : 0;
  return result->state = product_of(description, a, b, d).status_with(*algorithm);
}

int cublasLtMatmul(Handle /*library*/, Handle description, const void* alpha, const void* a, Handle a_layout,
                   const void* b, Handle b_layout, const void* beta, const void* /*c*/, Handle /*c_layout*/, void* d,
                   Handle d_layout, const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                   Handle stream) {
  const Product product = product_of(description, a_layout, b_layout, d_layout);
  if (const int status = product.status_with(*algorithm); status != success) return status;
  const bool unscaled =
      product.a.type == type_i8 ? *static_cast<const int32_t*>(alpha) == 1 : *static_cast<const float*>(alpha) == 1;
  if (!unscaled || *static_cast<const int32_t*>(beta) != 0) return not_supported;
  const uint64_t* words = algorithm->data;
  // The heuristic's algorithms assume 256 bytes unless they are told less.
  bool sound = on_device(a, product.a, 256) && on_device(b, product.b, 256) && on_device(d, product.d, 256) &&
               (workspace_bytes == 0 || on_device(workspace, workspace_bytes, 256)) &&
               (words[split_word] <= 1 || workspace_bytes >= split_workspace * words[split_word]);
  if ((product.epilogue() & epilogue_bias) != 0)
    sound &= on_device(product.description.pointer<void>(desc_bias), 4 * product.d.rows, 16);
  if (product.outer_scales()) {
    sound &= on_device(product.description.pointer<void>(desc_a_scale), 4 * product.d.rows, 16) &&
             on_device(product.description.pointer<void>(desc_b_scale), 4 * product.d.columns, 16);
  }
  if (!sound) return invalid_value;

  // The simulated time is that of reading the operands so many times.
  const uint64_t passes = words[id_word] == slow                             ? 8
                          : words[id_word] == wrong                          ? 1
                          : words[tile_word] == 20 && words[split_word] == 2 ? 2
                                                                             : 4;
  const size_t bytes = passes * (product.a.columns + product.b.columns) * product.a.rows * size_of(product.a.type);
  const uint64_t products =
      product.a.columns * product.b.columns * product.a.rows * (size_of(product.a.type) == 1 ? 1 : half_product_cost);
  const bool spoil = words[id_word] == wrong;
  return control().queue_library_work(
             stream, [=] { multiply(product, a, b, d, spoil); }, bytes, products) == 0
             ? success
             : execution_failed;
}

}  // namespace hotrow::standin

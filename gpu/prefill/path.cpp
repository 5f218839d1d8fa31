#include "gpu/prefill/path.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace hotrow::gpu {
namespace {

const TileKernel& kernel_for(Number number, bool library) {
  return *std::find_if(std::begin(tile_kernels), std::end(tile_kernels),
                       [&](const TileKernel& kernel) { return kernel.number == number && kernel.library == library; });
}

// Decoding leaves each product with a relative error of about λ that prefill does not have, since it reads every row.
// So a path that adds less keeps the pack's budget. A stored model has no budget to spend.
bool keeps_quality(const TileKernel& kernel, const Model& model) {
  return kernel.added_error <= (model.packing && model.packing->prefill_merges_planes ? model.packing->lambda : 0);
}

// bf16 needs no scales, so bias and activation can go in the epilogue. Packed rows have no use for that, and their
// levels are exact in fp16.
Number sixteen_bits(const Model& model, const DeviceFacts& facts) {
  return !model.packing && facts.sm >= kernel_for(Number::bf16, true).least_sm ? Number::bf16 : Number::fp16;
}

bool has_tensor_cores(const DeviceFacts& facts) {
  return facts.sm >= 75 && facts.name.find("GTX 16") == std::string::npos;
}

// Float weights gain nothing from int8.
bool is_quantised(const Model& model) {
  size_t all = 0, floats = 0;
  for (const LayerSpec& layer : model.config.specs) {
    for (const ProductSpec& product : layer.products) {
      for (const Matrix& matrix : model.matrices(product)) {
        for (const SourceMatrix::Part& part : std::get<SourceMatrix>(matrix).parts) {
          all += part.weights.outputs * part.weights.inputs;
          floats += is_float(part.weights.type) ? part.weights.outputs * part.weights.inputs : 0;
        }
      }
    }
  }
  return 100 * floats < all;
}

}  // namespace

// A GeForce card sums 16-bit products in f32 at a quarter of its rate for int8. Others do so at half, and cuBLASLt
// comes nearer to that rate than our kernel does to its own.
bool prefers_own_kernels(const Model& model, const DeviceFacts& facts, GemmRequest::Kind kind) {
  if (kind != GemmRequest::automatic) return kind == GemmRequest::own;
  return !model.packing && has_tensor_cores(facts) && facts.name.find("GeForce") != std::string::npos &&
         is_quantised(model);
}

void require_card_for(GemmRequest::Kind kind, const DeviceFacts& facts) {
  if (kind != GemmRequest::fp8 && kind != GemmRequest::fp16) return;
  const TileKernel& kernel = kernel_for(kind == GemmRequest::fp8 ? Number::fp8 : Number::fp16, true);
  if (facts.sm >= kernel.least_sm) return;
  throw Error(fmt::format("fast {} needs sm_{} or later, and {} is sm_{}", name_of(kernel.number), kernel.least_sm,
                          facts.name, facts.sm),
              "use --gemm auto or --gemm int8");
}

PrefillPath choose_prefill_path(Context& context, const Model& model, const GemmRequest& request, Reporter& reporter) {
  const DeviceFacts& facts = context.facts();
  PrefillPath path;
  path.own_instruction = context.kernels().gemm_stored_mma.has_mma() ? "mma" : "dp4a";
  if (facts.sm < kernel_for(Number::int8, true).least_sm) {
    path.reason = "this card has no int8 tensor cores";
  } else if (prefers_own_kernels(model, facts, request.kind)) {
    path.reason = request.kind == GemmRequest::own
                      ? "set by --gemm"
                      : "they take the weights as stored, and this card is slower in 16 bits";
    path.prefers_own = true;
  } else {
    try {
      path.library = std::make_unique<BlasLibrary>(
          context, request.libraries.empty() ? BlasLibrary::usual_names(facts) : request.libraries);
    } catch (const Error& error) {
      if (request.kind >= GemmRequest::fp8)
        throw Error(fmt::format("--gemm fp8 and fp16 need cuBLASLt: {}", error.what()), error.fix());
      path.reason = fmt::format("no cuBLASLt: {}; fix: {}", error.what(), error.fix());
    }
  }
  if (!path.library) {
    if (const TileKernel& ours = kernel_for(Number::int8, false); keeps_quality(ours, model)) path.kernel = ours;
    return path;
  }

  path.cache.emplace(AlgorithmCache::location(request.algorithm_cache), facts, path.library->version(), reporter);
  const bool eight_bits = request.kind == GemmRequest::automatic ? keeps_quality(kernel_for(Number::int8, true), model)
                                                                 : request.kind != GemmRequest::fp16;
  path.kernel = kernel_for(!eight_bits                        ? sixteen_bits(model, facts)
                           : request.kind == GemmRequest::fp8 ? Number::fp8
                                                              : Number::int8,
                           true);
  path.forced = request.kind >= GemmRequest::fp8;  // int8 can also be had without the library
  if (request.kind != GemmRequest::automatic) {
    path.reason = model.packing || !eight_bits ? "set by --gemm" : "set by --gemm; it rounds the stored weights again";
  } else {
    path.reason = eight_bits      ? "as fast as FP8 where there is that, and more accurate"
                  : model.packing ? "8 bits would break this pack's quality budget"
                                  : "8 bits would round the stored weights again";
  }
  if (model.packing && !keeps_quality(*path.kernel, model)) {
    throw Error(
        fmt::format("{} adds more error than this pack's quality budget has room for", name_of(path.kernel->number)),
        "use --gemm auto or --gemm fp16, or pack with a larger --max-kl");
  }
  return path;
}

std::string describe(const PrefillPath& path, const DeviceFacts& facts) {
  if (!path.library) return fmt::format("int8 by int8 with {}, in hotrow's own kernels", path.own_instruction);
  const Number number = path.kernel->number;
  const char* units = has_tensor_cores(facts) ? " on tensor cores" : number == Number::int8 ? " with dp4a" : "";
  return fmt::format("{0} by {0}{1}, through {2}", name_of(number), units, path.library->describe());
}

}  // namespace hotrow::gpu

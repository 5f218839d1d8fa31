#include "runtime/formats/gguf_types.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "runtime/base/plain_text.h"
#include "runtime/weights/dense.h"

namespace hotrow {
namespace {

// By GGUF's id. The gaps are types that were withdrawn.
constexpr std::string_view type_names[] = {
    "F32",      "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",     "Q2_K",
    "Q3_K",     "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL",   "IQ3_S",
    "IQ2_S",    "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "Q4_0_4_4", "Q4_0_4_8",
    "Q4_0_8_8", "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0",  "Q2_0",     "F8_E4M3"};

constexpr uint32_t ollama_mxfp4_type = 4;  // withdrawn from Ollama too
constexpr uint32_t q2_0_type = 42;

struct ForkType {
  uint32_t id;
  std::string_view name;
  std::string_view fork = "ik_llama.cpp";
};
constexpr std::string_view prism_fork = "Prism's llama.cpp";
constexpr ForkType fork_types[] = {{36, "I2_S", "bitnet.cpp"},
                                   {133, "Q6_0"},
                                   {134, "IQ1_BN"},
                                   {135, "IQ2_BN"},
                                   {137, "IQ2_K"},
                                   {138, "IQ3_K"},
                                   {139, "IQ4_K"},
                                   {140, "IQ5_K"},
                                   {141, "IQ6_K"},
                                   {142, "PQ2_0", prism_fork},
                                   {143, "PTQ1_0", prism_fork},
                                   {144, "IQ4_KS"},
                                   {145, "IQ2_KS"},
                                   {146, "IQ4_KSS"},
                                   {152, "IQ5_KS"},
                                   {153, "IQ2_KT"},
                                   {154, "IQ3_KT"},
                                   {155, "IQ4_KT"},
                                   {156, "IQ3_KS"},
                                   {157, "IQ2_KL"},
                                   {158, "IQ1_KT"}};

constexpr auto fork_fix = "use a file made for llama.cpp itself, such as Q4_K_M or IQ3_M";

std::string_view name_of_id(uint32_t id) { return id < std::size(type_names) ? type_names[id] : ""; }

// As "NAME of the fork FORK", or empty.
std::string describe_fork_type(uint32_t id) {
  const auto known = std::ranges::find(fork_types, id, &ForkType::id);
  if (known != std::end(fork_types)) return fmt::format("{} of the fork {}", known->name, known->fork);
  const bool interleaved = id >= 200 && id < 400;  // its types whose names end in _R4 and the like
  return interleaved ? fmt::format("{}, a repacked type of the fork ik_llama.cpp", id) : "";
}

// Prism's first Q2_0 has this id, but one scale for 128 weights. Its tensors lie too close for llama.cpp's blocks.
void refuse_long_q2_0_blocks(const GgufHeader& header) {
  const auto too_close = [](const GgufHeader::Tensor& tensor, const GgufHeader::Tensor& next) {
    constexpr BlockFormat format = format_of(WeightType::q2_0);
    double bytes = static_cast<double>(format.bytes) / format.weights;
    for (const size_t size : tensor.shape) bytes *= static_cast<double>(size);
    return tensor.type == q2_0_type && next.offset > tensor.offset &&
           static_cast<double>(next.offset - tensor.offset) < bytes;
  };
  const auto found = std::ranges::adjacent_find(header.tensors(), too_close);
  if (found == header.tensors().end()) return;
  header.refuse(fmt::format("tensor {} is too small for Q2_0; it seems to have the blocks of 128 of the fork {}",
                            printable(found->name), prism_fork),
                "use the file with blocks of 64, whose name may have g64 in it");
}

}  // namespace

WeightType weight_type_of(const GgufHeader& header, const GgufHeader::Tensor& tensor) {
  const std::string_view name = name_of_id(tensor.type);
  std::array<std::string_view, weight_types> supported;
  for (uint32_t type = 0; type < weight_types; ++type) {
    supported[type] = name_of(static_cast<WeightType>(type));
    if (name == supported[type]) return static_cast<WeightType>(type);
  }
  const auto problem = [&](std::string_view type) {
    return fmt::format("tensor {} has type {}, which is not supported", printable(tensor.name), type);
  };
  if (tensor.type == ollama_mxfp4_type) {
    header.refuse(problem("4, the MXFP4 of Ollama's first gpt-oss files"),
                  "pull the model again, or use ggml-org's file");
  }
  if (const std::string forked = describe_fork_type(tensor.type); !forked.empty())
    header.refuse(problem(forked), fork_fix);
  header.refuse(problem(name.empty() ? std::to_string(tensor.type) : std::string(name)),
                fmt::format("use a file such as Q4_K_M, with only these types: {}", fmt::join(supported, ", ")));
}

void refuse_forked_weights(const GgufHeader& header) {
  if (const auto key = header.first_key_starting_with("prism.hadamard.")) {
    header.refuse(fmt::format("it has the key {}: its weights are rotated for the fork {}, which is not supported",
                              printable(*key), prism_fork),
                  "use a file of the model without rotated weights");
  }
  refuse_long_q2_0_blocks(header);
}

}  // namespace hotrow

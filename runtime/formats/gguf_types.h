#pragma once

#include "runtime/formats/gguf_header.h"
#include "runtime/weights/types.h"

namespace hotrow {

// A type that hotrow lacks is an Error, which names it and the fork that it comes from.
WeightType weight_type_of(const GgufHeader& header, const GgufHeader::Tensor& tensor);

// Throws an Error for a fork's file that has known types, but whose weights would be misread.
void refuse_forked_weights(const GgufHeader& header);

}  // namespace hotrow

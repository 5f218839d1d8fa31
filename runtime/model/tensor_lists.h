#pragma once

#include "runtime/model/tensors.h"

// The parts of tensor_registry() that are no products.
namespace hotrow {

std::vector<VectorTensor> vector_tensors();

std::vector<OuterTensor> outer_tensors();
std::vector<SideTensor> side_tensors();
NgramTensors ngram_tensors();
MtpTensors mtp_tensors();

}  // namespace hotrow

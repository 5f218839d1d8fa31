#pragma once

#include <string>
#include <vector>

#include "runtime/base/file.h"

namespace hotrow {

// The elements of the one-dimensional tensor in a file that torch.save wrote, such as PowerInfer's activation counts.
// All are finite. Nothing in the file's pickle is executed. `origin` names the file in errors.
std::vector<float> parse_torch_vector(Bytes content, const std::string& origin);

}  // namespace hotrow

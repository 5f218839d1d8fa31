#pragma once

#include <span>
#include <string>

namespace hotrow {

std::string to_base64(std::span<const std::byte> bytes);

}  // namespace hotrow

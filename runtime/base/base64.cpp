#include "runtime/base/base64.h"

#include <openssl/evp.h>

#include "runtime/base/units.h"

namespace hotrow {

std::string to_base64(std::span<const std::byte> bytes) {
  std::string text(4 * divide_up(bytes.size(), 3), '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

}  // namespace hotrow

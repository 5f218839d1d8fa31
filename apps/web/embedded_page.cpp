#include "apps/web/embedded_page.h"

#include <fmt/core.h>
#include <openssl/sha.h>

#include <array>

#include "runtime/base/base64.h"

namespace hotrow::app {
namespace {

// How a content security policy allows one inline style or script.
std::string policy_hash(std::string_view content) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest.data());
  return fmt::format("'sha256-{}'", to_base64(std::as_bytes(std::span(digest))));
}

}  // namespace

std::string fill_page(const char* html, const char* style, const std::string& script, std::string_view json) {
  std::string data;  // with no "<", nothing in it can end its element
  for (const char byte : json) data += byte == '<' ? std::string_view("\\u003c") : std::string_view(&byte, 1);
  return fmt::format(fmt::runtime(html), fmt::arg("style_hash", policy_hash(style)),
                     fmt::arg("script_hash", policy_hash(script)), fmt::arg("style", style), fmt::arg("script", script),
                     fmt::arg("data", data));
}

}  // namespace hotrow::app

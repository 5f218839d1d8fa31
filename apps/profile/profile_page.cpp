#include "apps/profile/profile_page.h"

#include <fmt/core.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

// clang-format off
#define HOTROW_EMBED(symbol, file) \
  asm(".pushsection .rodata\n" #symbol ":\n.incbin \"" HOTROW_PAGE_FOLDER "/" file "\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char symbol[]  // NOLINT(bugprone-macro-parentheses)
// clang-format on
HOTROW_EMBED(hotrow_page_html, "page.html");
HOTROW_EMBED(hotrow_page_css, "page.css");
HOTROW_EMBED(hotrow_page_charts, "charts.js");
HOTROW_EMBED(hotrow_page_js, "page.js");

namespace hotrow::app {
namespace {

// How a content security policy allows one inline style or script.
std::string policy_hash(std::string_view content) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest.data());
  std::array<unsigned char, 2 * SHA256_DIGEST_LENGTH> base64{};
  EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  return fmt::format("'sha256-{}'", reinterpret_cast<const char*>(base64.data()));
}

}  // namespace

std::string profile_page(std::string_view json) {
  std::string data;  // with no "<", nothing in it can end its element
  for (const char byte : json) data += byte == '<' ? std::string_view("\\u003c") : std::string_view(&byte, 1);
  const char* style = hotrow_page_css;
  const std::string script = std::string(hotrow_page_charts) + hotrow_page_js;
  return fmt::format(fmt::runtime(static_cast<const char*>(hotrow_page_html)),
                     fmt::arg("style_hash", policy_hash(style)), fmt::arg("script_hash", policy_hash(script)),
                     fmt::arg("style", style), fmt::arg("script", script), fmt::arg("data", data));
}

}  // namespace hotrow::app

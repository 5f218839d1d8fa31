#include "runtime/hub/checksum.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <memory>

#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/units.h"
#include "runtime/hub/names.h"

namespace hotrow::hub {
namespace {

void require_success(int result) {
  if (result != 1) throw Error("OpenSSL could not compute a checksum", "check that it allows SHA-1 and SHA-256");
}

}  // namespace

bool matches_checksum(const Path& path, std::string_view checksum) {
  const MappedFile file(path);
  const bool is_git_blob = checksum.size() == sha1_digits;
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require_success(EVP_DigestInit_ex(hash.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr));
  if (is_git_blob) {
    const std::string header = fmt::format("blob {}", file.bytes().size());
    require_success(EVP_DigestUpdate(hash.get(), header.c_str(), header.size() + 1));  // with its NUL
  }
  for (Bytes rest = file.bytes(); !rest.empty();) {
    const Bytes piece = rest.first(std::min(rest.size(), 8 * MiB));
    require_success(EVP_DigestUpdate(hash.get(), piece.data(), piece.size()));
    release_pages(piece);
    rest = rest.subspan(piece.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  require_success(EVP_DigestFinal_ex(hash.get(), digest.data(), &length));
  std::string digits;
  for (unsigned i = 0; i < length; ++i) digits += fmt::format("{:02x}", digest[i]);
  return digits == checksum;
}

}  // namespace hotrow::hub

#pragma once

#include <optional>
#include <string>
#include <string_view>

// Checks on the names that become parts of paths and URLs. None that passes needs escaping or can leave its folder.
namespace hotrow::hub {

struct ModelName {
  std::string owner;
  std::string repository;
  std::string revision;  // a branch, tag or commit; may contain slashes
  std::string tag;       // a GGUF's quantisation, or a file's name; may be empty

  std::string id() const { return owner + "/" + repository; }
};

std::optional<ModelName> parse_model_name(std::string_view text);

constexpr size_t sha1_digits = 40;
constexpr size_t sha256_digits = 64;

// A commit or a checksum, in lower-case hexadecimal.
bool is_hash(std::string_view text);
bool is_plain_file_name(std::string_view text);
// Plain file names joined by slashes.
bool is_plain_path(std::string_view text);

}  // namespace hotrow::hub

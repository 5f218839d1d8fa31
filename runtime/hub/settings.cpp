#include "runtime/hub/settings.h"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::hub {
namespace {

std::string first_set(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (std::string value = environment(variable); !value.empty()) return value;
  }
  return "";
}

bool is_true(const std::string& value) {
  const auto spellings = {"1", "on", "yes", "true"};
  return std::any_of(spellings.begin(), spellings.end(),
                     [&](const char* spelling) { return strcasecmp(value.c_str(), spelling) == 0; });
}

// A "~" that no shell has expanded means the home folder to huggingface_hub, so it must here too.
Path expand_home(const std::string& path) {
  return path.starts_with("~/") ? environment("HOME") + path.substr(1) : path;
}

Path hub_home() {
  const std::string home = environment("HF_HOME");
  return home.empty() ? user_cache_folder() / "huggingface" : expand_home(home);
}

std::string stored_token() {
  const std::string chosen = environment("HF_TOKEN_PATH");
  const Path path = chosen.empty() ? hub_home() / "token" : expand_home(chosen);
  std::error_code code;
  return std::filesystem::exists(path, code) ? read_file(path, 16 * KiB) : "";
}

std::string token() {
  if (is_true(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  std::string text = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (text.empty()) text = stored_token();
  constexpr const char* white_space = " \t\r\n";
  text.erase(0, text.find_first_not_of(white_space));
  text.erase(text.find_last_not_of(white_space) + 1);
  if (std::any_of(text.begin(), text.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    throw Error("the Hugging Face token contains a space, a line break or a character outside ASCII",
                "put only the token in HF_TOKEN, or in the token file");
  }
  return text;
}

std::string endpoint() {
  std::string url = environment("HF_ENDPOINT");
  if (url.empty()) return "https://huggingface.co";
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    throw Error("HF_ENDPOINT does not start with https:// or http://", "correct it, or unset it");
  }
  url.erase(url.find_last_not_of('/') + 1);
  return url;
}

long stall_seconds(const char* variable) {
  constexpr long usual = 30, longest = 3600;
  const std::string text = environment(variable);
  if (text.empty()) return usual;
  long seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || seconds < 1) {
    throw Error(fmt::format("{} is \"{}\"", variable, text), "set it to a whole number of seconds, at least 1");
  }
  return std::min(seconds, longest);
}

}  // namespace

Path cache_root() {
  const std::string root = first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  return root.empty() ? hub_home() / "hub" : expand_home(root);
}

bool is_offline() { return is_true(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})); }

NetworkSettings network_settings() {
  return {.endpoint = endpoint(),
          .token = token(),
          .certificates = environment("SSL_CERT_FILE"),
          .api_stall_seconds = stall_seconds("HF_HUB_ETAG_TIMEOUT"),
          .download_stall_seconds = stall_seconds("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace hotrow::hub

#include "runtime/hub/settings.h"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <charconv>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/hub/path_expansion.h"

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

// The first of `variables` that is set, or else `usual()`, expanded as huggingface_hub expands it.
template <class Usual>
Path path_from(std::initializer_list<const char*> variables, Usual usual) {
  const std::string chosen = first_set(variables);
  return expand_variables(expand_home(chosen.empty() ? usual().native() : chosen));
}

Path hub_home() {
  return path_from({"HF_HOME"}, [] {
    const std::string cache = environment("XDG_CACHE_HOME");
    return Path(cache.empty() ? "~/.cache" : cache) / "huggingface";
  });
}

std::string stored_token() {
  const Path path = path_from({"HF_TOKEN_PATH"}, [] { return hub_home() / "token"; });
  std::error_code code;
  if (!std::filesystem::exists(path, code)) return "";
  const std::string saved = read_file(path, 16 * KiB);
  require_utf8(saved, path.native());
  return std::string(without_bom(saved));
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

// Removes "USER:PASSWORD@" from `url`, and returns it.
std::string take_login(std::string& url) {
  const size_t start = url.find("://") + 3, mark = url.rfind('@', url.find('/', start));
  if (mark == url.npos) return "";
  std::string login = url.substr(start, mark + 1 - start);
  url.erase(start, login.size());
  return login;
}

long stall_seconds(const char* variable) {
  constexpr long usual = 30, longest = 3600;
  const std::string text = environment(variable);
  if (text.empty()) return usual;
  long seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || seconds < 0) {
    throw Error(fmt::format("{} is \"{}\"", variable, text), "set it to a whole number of seconds");
  }
  return seconds == 0 ? usual : std::min(seconds, longest);
}

}  // namespace

Path cache_root() {
  return expand_home(path_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, [] { return hub_home() / "hub"; }));
}

bool is_offline() { return is_true(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})); }

NetworkSettings network_settings() {
  std::string url = endpoint();
  const std::string login = take_login(url);
  return {.endpoint = url,
          .login = login,
          .token = token(),
          .certificates = environment("SSL_CERT_FILE"),
          .api_stall_seconds = stall_seconds("HF_HUB_ETAG_TIMEOUT"),
          .download_stall_seconds = stall_seconds("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace hotrow::hub

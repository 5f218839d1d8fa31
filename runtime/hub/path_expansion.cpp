#include "runtime/hub/path_expansion.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace hotrow::hub {
namespace {

// Null if there is no such user. An empty name is this process's.
const char* home_of(const std::string& user) {
  if (const char* home = std::getenv("HOME"); home != nullptr && user.empty()) return home;
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  return account != nullptr ? account->pw_dir : nullptr;
}

}  // namespace

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const char* home = home_of(path.substr(1, end - 1));
  return home != nullptr ? home + path.substr(end) : path;
}

std::string expand_variables(const std::string& path) {
  constexpr auto word = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  std::string expanded;
  size_t done = 0;
  for (size_t sign = path.find('$'); sign != path.npos; sign = path.find('$', done)) {
    const size_t close = path[sign + 1] == '{' ? path.find('}', sign) : path.npos;
    const bool braced = close != path.npos;
    const size_t end = braced ? close + 1 : std::min(path.find_first_not_of(word, sign + 1), path.size());
    const std::string name = braced ? path.substr(sign + 2, close - sign - 2) : path.substr(sign + 1, end - sign - 1);
    const char* value = std::getenv(name.c_str());
    expanded += value != nullptr ? path.substr(done, sign - done) + value : path.substr(done, end - done);
    done = end;
  }
  return expanded + path.substr(done);
}

}  // namespace hotrow::hub

#include "apps/cli/standard_input.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::app {
namespace {

constexpr int patience_ms = 3000;
constexpr int forever = -1;

// All zeros if it is closed.
struct stat input_status() {
  struct stat status {};
  return fstat(STDIN_FILENO, &status) == 0 ? status : decltype(status){};
}

// Whether a byte or the end has come in that time.
bool wait_for_input(int milliseconds) {
  pollfd input{STDIN_FILENO, POLLIN};
  int ready = 0;
  do {
    ready = poll(&input, 1, milliseconds);
  } while (ready < 0 && errno == EINTR);
  return ready != 0;
}

bool has_unread_bytes() {
  int bytes = 0;
  return ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes != 0;
}

bool is_standard_input(const struct stat& file) {
  const struct stat input = input_status();
  return file.st_dev == input.st_dev && file.st_ino == input.st_ino;
}

// A shell puts a pipeline's commands in one process group. One that cannot be inspected, as under sudo, counts too.
bool follows_running_command() {
  std::error_code no_proc;
  for (const auto& process : std::filesystem::directory_iterator("/proc", no_proc)) {
    const pid_t id = std::atoi(process.path().filename().c_str());
    if (id == 0 || id == getpid() || getpgid(id) != getpgrp()) continue;
    struct stat output {};
    if (stat((process.path() / "fd/1").c_str(), &output) == 0 ? is_standard_input(output) : errno == EACCES)
      return true;
  }
  return false;
}

}  // namespace

bool has_piped_text(bool has_other_text, Reporter& reporter) {
  const mode_t mode = input_status().st_mode;
  if (!S_ISFIFO(mode) && !S_ISSOCK(mode) && !S_ISREG(mode)) return false;
  if (wait_for_input(patience_ms)) return has_unread_bytes();
  if (!has_other_text || follows_running_command()) {
    reporter.note("waiting for text on the standard input");
    wait_for_input(forever);
  }
  if (wait_for_input(0)) return has_unread_bytes();
  reporter.note("the standard input is silent, so it is not read; -f /dev/stdin waits for it, and </dev/null does not");
  return false;
}

bool names_standard_input(const std::vector<std::string>& paths) {
  return std::any_of(paths.begin(), paths.end(), [](const std::string& path) {
    struct stat status {};
    return stat(path.c_str(), &status) == 0 && is_standard_input(status);
  });
}

std::string read_standard_input(uint64_t limit) {
  std::string content;
  std::array<char, 64 * KiB> chunk{};
  while (content.size() <= limit) {
    wait_for_input(forever);  // its writer may have made it non-blocking
    const ssize_t count = read(STDIN_FILENO, chunk.data(), chunk.size());
    if (count == 0) return content;
    if (count < 0 && errno != EINTR && errno != EAGAIN) throw_file_error("read", standard_input_name, errno);
    if (count > 0) content.append(chunk.data(), static_cast<size_t>(count));
  }
  throw Error(fmt::format("{} is longer than the limit of {}", standard_input_name, format_bytes(limit)),
              "send less text");
}

}  // namespace hotrow::app

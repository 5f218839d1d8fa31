#include "apps/cli/terminal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <iostream>
#include <utility>

#include "runtime/base/json.h"
#include "runtime/base/units.h"

namespace hotrow::app {

void TerminalReporter::clear_bar() {
  if (std::exchange(bar_visible_, false)) std::fputs("\r\033[K", stderr);
}

void TerminalReporter::note(std::string_view line) {
  clear_bar();
  fmt::print(stderr, "{}\n", line);
}

void TerminalReporter::progress(std::string_view task, uint64_t done, uint64_t total) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  const double now = now_seconds();
  if (done >= total) {
    task_.clear();
    return clear_bar();
  }
  if (task != task_) {
    task_ = task;
    started_ = now;
    done_at_start_ = done;
  } else if (now - last_shown_ < (terminal ? 0.1 : 10)) {
    return;
  }
  last_shown_ = now;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  std::string status = fmt::format("{:3.0f}%", 100 * share);
  if (done > done_at_start_) {
    const double left =
        (now - started_) * static_cast<double>(total - done) / static_cast<double>(done - done_at_start_);
    status += fmt::format(", {} left", format_duration(left));
  }
  if (!terminal) return note(fmt::format("{}: {}", task, status));
  constexpr size_t width = 20;
  fmt::print(stderr, "\r{:.36} [{:{}}] {}\033[K", task, std::string(static_cast<size_t>(share * width), '#'), width,
             status);
  bar_visible_ = true;
}

void TerminalReporter::show(const std::vector<ReportLine>& lines) { note(format_report(lines)); }

bool confirm_on_terminal() {
  if (isatty(STDIN_FILENO) == 0 || isatty(STDERR_FILENO) == 0) return true;
  if (const pid_t foreground = tcgetpgrp(STDIN_FILENO); foreground > 0 && foreground != getpgrp()) return true;
  while (true) {
    std::fputs("Go on? [Y/n] ", stderr);
    std::string answer;
    if (!std::getline(std::cin, answer)) return false;
    answer = boost::to_lower_copy(boost::trim_copy(answer));
    if (answer.empty() || answer == "y" || answer == "yes") return true;
    if (answer == "n" || answer == "no") return false;
  }
}

void print(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw_file_error("write", "the standard output", errno);
  }
}

void print_json(const Json& value) { print(dump_json(value) + '\n'); }

}  // namespace hotrow::app

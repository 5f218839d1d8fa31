#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "runtime/base/reporter.h"
#include "scheduler/engine/engine.h"

// Answers and reports go to stdout. Everything else goes to stderr.
namespace hotrow::app {

// A progress bar on a terminal; elsewhere, a line every few seconds.
class TerminalReporter final : public Reporter {
 public:
  ~TerminalReporter() override { clear_bar(); }
  void note(std::string_view line) override;
  void progress(std::string_view task, uint64_t done, uint64_t total) override;
  void show(const std::vector<ReportLine>& lines);

 private:
  void clear_bar();

  std::string task_;
  double started_ = 0;
  uint64_t done_at_start_ = 0;
  double last_shown_ = 0;
  bool bar_visible_ = false;
};

// Asks whether to go on, if a user is there to answer. In a pipe or in the background, the answer is yes.
bool confirm_on_terminal();

// Writes and flushes. A failure, such as a full disk, is an Error.
void print(std::string_view text);
void print_json(const nlohmann::json& value);

}  // namespace hotrow::app

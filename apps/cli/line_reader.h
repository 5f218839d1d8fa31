#pragma once

#include <histedit.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <optional>
#include <string>

#include "runtime/base/plain_text.h"

namespace hotrow::app {

// While one lives, Ctrl-C sets a flag instead of ending the program.
class Interruption {
 public:
  // What becomes of a read or a write that is waiting then.
  enum class Calls { go_on, fail };

  explicit Interruption(Calls calls);
  Interruption(const Interruption&) = delete;
  ~Interruption() { sigaction(SIGINT, &before_, nullptr); }

  bool happened() const { return happened_; }
  static void note() { happened_ = true; }

 private:
  static inline std::atomic<bool> happened_;
  struct sigaction before_ {};
};

// Messages from stdin: with editing and history on a terminal, and otherwise as they come.
class LineReader {
 public:
  // Unless `history` is empty, typed lines are added to that file, and those in it can be recalled.
  explicit LineReader(const Path& history);
  LineReader(const LineReader&) = delete;

  bool is_terminal() const { return editor_ != nullptr; }
  // One line, or all those between two lines of """. Empty after Ctrl-C, and nothing at the end of the input.
  std::optional<std::string> read_message();

 private:
  std::optional<std::string> read_line();
  std::optional<std::string> edit_line();
  void remember(const std::string& line) const;

  std::unique_ptr<History, void (*)(History*)> history_{nullptr, history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
  std::optional<File> history_file_;
  TextCheck place_;  // of the next line in a pipe
  bool is_in_block_ = false;
};

}  // namespace hotrow::app

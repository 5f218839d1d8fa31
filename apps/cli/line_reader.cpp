#include "apps/cli/line_reader.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <clocale>
#include <sstream>

#include "apps/cli/standard_input.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::app {
namespace {

constexpr int history_lines = 1000;
constexpr size_t max_message_bytes = 16 * MiB;
constexpr std::string_view block_mark = R"(""")";

void require_message_size(size_t bytes) {
  if (bytes <= max_message_bytes) return;
  throw Error(fmt::format("a message is longer than the limit of {}", format_bytes(max_message_bytes)),
              "check that the input is text, with one message on each line");
}

const char* show_prompt(EditLine* editor) {
  const bool* is_in_block = nullptr;
  el_get(editor, EL_CLIENTDATA, &is_in_block);
  return *is_in_block ? ". " : "> ";
}

// As a signal, Ctrl-C would go unnoticed if it came between two reads, and then discard the next line.
void take_ctrl_c_as_key(EditLine* editor) {
  constexpr auto name = "discard-line";
  const auto discard = [](EditLine* /*editor*/, int /*key*/) -> unsigned char {
    Interruption::note();
    return CC_EOF;
  };
  el_set(editor, EL_ADDFN, name, "Discard the line", +discard);
  el_set(editor, EL_SETTY, "-d", "-intr", "intr=", nullptr);  // now, and when it rereads the settings
  el_set(editor, EL_BIND, "^C", name, nullptr);
  el_set(editor, EL_BIND, "-a", "^C", name, nullptr);  // in vi's command mode
}

// What is typed may be private, so only its owner can read the file.
File open_history(const Path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (descriptor < 0) throw_file_error("write", path, errno);
  File file(descriptor, path);
  if (is_regular_file(path) && fchmod(descriptor, 0600) != 0) throw_file_error("protect", path, errno);
  return file;
}

}  // namespace

Interruption::Interruption(Calls calls) {
  happened_ = false;
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { note(); };
  action.sa_flags = calls == Calls::go_on ? SA_RESTART : 0;
  sigaction(SIGINT, &action, &before_);
}

LineReader::LineReader(const Path& history_path) {
  if (isatty(STDIN_FILENO) == 0) return;
  std::setlocale(LC_CTYPE, "C.UTF-8");  // in the C locale, libedit drops all but ASCII
  history_.reset(history_init());
  editor_.reset(el_init("hotrow", stdin, stderr, stderr));
  if (!history_ || !editor_) throw std::bad_alloc();
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, history_lines);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  el_set(editor_.get(), EL_CLIENTDATA, &is_in_block_);
  el_set(editor_.get(), EL_PROMPT, show_prompt);
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_SIGNAL, 1);  // restores the terminal on a signal, and follows its size
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_BIND, "^R", "em-inc-search-prev", nullptr);
  el_set(editor_.get(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor_.get(), EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
  el_source(editor_.get(), nullptr);  // ~/.editrc
  take_ctrl_c_as_key(editor_.get());
  if (history_path.empty()) return;
  history_file_.emplace(open_history(history_path));
  std::istringstream earlier(read_file(history_path, 64 * MiB));
  for (std::string line; std::getline(earlier, line);) history(history_.get(), &event, H_ENTER, line.c_str());
}

void LineReader::remember(const std::string& line) const {
  HistEvent event;
  history(history_.get(), &event, H_ENTER, line.c_str());
  if (history_file_ && dprintf(history_file_->descriptor(), "%s\n", line.c_str()) < 0) {
    throw_file_error("write", history_file_->path(), errno);
  }
}

std::optional<std::string> LineReader::edit_line() {
  const Interruption interruption(Interruption::Calls::fail);
  int size = 0;
  const char* typed = el_gets(editor_.get(), &size);
  if (typed == nullptr || interruption.happened()) std::fputs("\n", stderr);
  if (interruption.happened()) {
    is_in_block_ = false;
    return "";
  }
  if (typed == nullptr) return std::nullopt;
  std::string line = typed;
  if (line.ends_with('\n')) line.pop_back();
  if (!line.empty()) remember(line);
  return line;
}

std::optional<std::string> LineReader::read_line() {
  if (is_terminal()) return edit_line();
  std::string line;
  int byte = 0;
  while ((byte = std::getchar()) != EOF && byte != '\n') require_message_size((line += static_cast<char>(byte)).size());
  if (std::ferror(stdin) != 0) throw_file_error("read", standard_input_name, errno);
  if (byte == EOF && line.empty()) return std::nullopt;
  require_utf8<UsageError>(line, standard_input_name, place_);
  place_.offset += line.size() + 1;
  if (place_.line == 1) line = std::string(without_bom(line));
  ++place_.line;
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

std::optional<std::string> LineReader::read_message() {
  std::optional<std::string> line = read_line();
  if (line != block_mark) return line;
  std::string message;
  for (is_in_block_ = true; (line = read_line()) && line != block_mark;) {
    if (!is_in_block_) return "";
    require_message_size((message += *line + '\n').size());
  }
  is_in_block_ = false;
  if (!message.empty()) message.pop_back();
  return message;
}

}  // namespace hotrow::app

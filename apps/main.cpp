#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "apps/cli/commands.h"
#include "runtime/base/error.h"
#include "runtime/base/mapped_file.h"

namespace hotrow::app {
namespace {

struct Command {
  std::string_view name;
  const char* summary;
  void (*run)(Flags&, Arguments, TerminalReporter&);
};

constexpr Command commands[] = {
    {"run", "Continue a prompt.", run_command},
    {"chat", "Talk with a model through its chat template.", chat_command},
    {"serve", "Answer HTTP requests in OpenAI's, Anthropic's and llama.cpp's formats, and show a chat page.",
     serve_command},
    {"pack", "Write a .hotrow file. The other commands do this on first use of a model.", pack_command},
    {"perplexity", "Score a text, and compare with the source weights.", perplexity_command},
    {"bench", "Measure prefill and decode speed.", bench_command},
    {"profile", "Measure what a model reads on your text, and predict what a card would gain.", profile_command},
    {"tokenize", "Print a text's token ids as a JSON array.", tokenize_command},
    {"models", "List and remove the packs in the cache.", models_command},
    {"tune", "Find this GPU's fastest cuBLASLt algorithms for a model's long prompts.", tune_command},
    {"doctor", "Explain this machine, and why its GPU can or cannot be used.", doctor_command},
};

void print_help() {
  print("usage: hotrow COMMAND [flags]\n\n");
  for (const Command& command : commands) print(fmt::format("  {:12}{}\n", command.name, command.summary));
  print("\n`hotrow COMMAND --help` lists a command's flags.\n");
}

void dispatch(Arguments arguments) {
  if (arguments.empty()) throw UsageError("no command was given", "see `hotrow --help`");
  const std::string_view name = arguments.front();
  if (name == "--help" || name == "-h" || name == "help") return print_help();
  if (name == "--version") return print("hotrow " HOTROW_VERSION "\n");
  for (const Command& command : commands) {
    if (command.name != name) continue;
    TerminalReporter reporter;
    Flags flags(std::string(name), command.summary, reporter);
    return command.run(flags, arguments.subspan(1), reporter);
  }
  throw UsageError(fmt::format("\"{}\" is not a command", name), "see `hotrow --help`");
}

// With SA_RESETHAND, any other crash goes on as usual when this returns.
void explain_crash(int /*signal*/) {
  const char* cause = MappedFile::explain_crash();
  if (cause != nullptr && write(STDERR_FILENO, cause, std::strlen(cause)) >= 0) _exit(1);
}

void install_signal_handlers() {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit then fails the write, like a full disk
  struct sigaction action {};
  action.sa_handler = explain_crash;
  action.sa_flags = SA_RESETHAND;
  sigaction(SIGSEGV, &action, nullptr);
}

int fail(const char* problem, const char* fix, int status) {
  std::fprintf(stderr, "error: %s\n  fix: %s\n", problem, fix);
  return status;
}

}  // namespace
}  // namespace hotrow::app

int main(int argc, char** argv) {
  using namespace hotrow;
  app::install_signal_handlers();
  try {
    app::dispatch({argv + 1, argv + argc});
    return 0;
  } catch (const UsageError& error) {
    return app::fail(error.what(), error.fix().c_str(), 2);
  } catch (const Error& error) {
    return app::fail(error.what(), error.fix().c_str(), 1);
  } catch (const std::filesystem::filesystem_error& error) {
    return app::fail(error.what(), "check that path and its permissions", 1);
  } catch (const std::bad_alloc&) {
    return app::fail("out of memory", "free some memory, or lower -c", 1);
  } catch (const std::exception& error) {
    return app::fail(error.what(), "this is a fault in hotrow: please report it with the command", 1);
  }
}

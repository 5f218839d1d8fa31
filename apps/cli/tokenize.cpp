#include <fmt/ranges.h>

#include "apps/cli/commands.h"
#include "runtime/base/error.h"

namespace hotrow::app {

void tokenize_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  ModelRequest request;
  std::optional<std::string> prompt, file;
  bool no_bos = false, no_special = false, json = false;
  flags.add_model(request);
  flags.add("file,f", "FILE", file, "the text, taken byte for byte (default: what is piped in)");
  flags.add_text("prompt,p", prompt, "the text itself");
  flags.add("no-bos", no_bos, "add no BOS or other marker");
  flags.add("no-special", no_special, "treat control tokens in the text as plain text");
  flags.add("json", json, "changes nothing: the output is JSON already");
  if (!flags.parse(arguments)) return;
  if (prompt && file) throw UsageError("only one text can be named", "give either -f FILE or -p TEXT");
  const std::optional<std::string> text = prompt ? prompt : read_exact_text(file, reporter);
  if (!text) throw UsageError("one text is needed", "give -f FILE or -p TEXT, or pipe it in");
  const std::vector<Token> tokens = open_tokenizer(request, reporter).encode(*text, {!no_bos, !no_special});
  print(fmt::format("[{}]\n", fmt::join(tokens, ", ")));
}

}  // namespace hotrow::app

#pragma once

#include "apps/cli/flags.h"
#include "apps/cli/terminal.h"
#include "apps/cli/user_files.h"

// Each command declares its flags, parses `arguments`, and throws if it fails.
namespace hotrow::app {

void run_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void chat_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void serve_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void pack_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void perplexity_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void bench_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void models_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void profile_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void doctor_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void tune_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);
void tokenize_command(Flags& flags, Arguments arguments, TerminalReporter& reporter);

}  // namespace hotrow::app

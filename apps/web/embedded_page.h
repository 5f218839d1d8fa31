#pragma once

#include <string>
#include <string_view>

// Makes a file under apps/ a string in the program.
// clang-format off
#define HOTROW_EMBED(symbol, file) \
  asm(".pushsection .rodata\n" #symbol ":\n.incbin \"" HOTROW_APPS_FOLDER "/" file "\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char symbol[]  // NOLINT(bugprone-macro-parentheses)
// clang-format on

namespace hotrow::app {

// Fills in {style}, {script} and {data}, and {style_hash} and {script_hash} for a content security policy.
std::string fill_page(const char* html, const char* style, const std::string& script, std::string_view json = {});

}  // namespace hotrow::app

#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace hotrow::test {

// The main() of a tool with a fixed number of arguments.
inline int run_tool(int argc, char** argv, int arguments, const char* usage,
                    const std::function<void(const std::vector<std::string>&)>& tool) noexcept {
  if (argc != arguments + 1) {
    std::fprintf(stderr, "usage: %s %s\n", argv[0], usage);
    return 2;
  }
  try {
    tool({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace hotrow::test

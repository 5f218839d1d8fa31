#pragma once

#include <cstdint>
#include <string_view>

namespace hotrow {

// Where long jobs tell the user what they are doing. This base class says nothing.
class Reporter {
 public:
  virtual ~Reporter() = default;
  virtual void note(std::string_view /*line*/) {}
  // May be called often. `done == total` ends the task.
  virtual void progress(std::string_view /*task*/, uint64_t /*done*/, uint64_t /*total*/) {}
};

}  // namespace hotrow

#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/file.h"
#include "runtime/weights/random_weights.h"

namespace hotrow::test {

// A new folder with a space in its name, removed with its content at the end of the scope.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();
  const Path& path() const { return path_; }

 private:
  Path path_;
};

// "problem; fix" of the Error that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);
bool contains(std::string_view text, std::string_view part);

// |actual - expected| / |expected|; NaN if either holds one, so that every comparison fails.
double relative_error(std::span<const float> actual, std::span<const float> expected);

}  // namespace hotrow::test

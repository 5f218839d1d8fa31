#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace hotrow {

// A failure that the user can act on. what() names the cause, and the file where there is one.
class Error : public std::runtime_error {
 public:
  Error(const std::string& problem, std::string fix) : std::runtime_error(problem), fix_(std::move(fix)) {}
  const std::string& fix() const { return fix_; }

 private:
  std::string fix_;
};

// The request itself is wrong, whatever the files and the machine are like.
class UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace hotrow

#pragma once

#include <ctime>

#include "runtime/base/error.h"
#include "runtime/chat/jinja/value.h"

namespace hotrow::jinja {

// A rendering took too many steps or too much memory.
class LimitError : public UsageError {
 public:
  using UsageError::UsageError;
};

// The part of Jinja that chat templates use, set up as transformers sets it up. Safe to share between threads.
class Template {
 public:
  // Bad syntax is an Error. `origin` names the template in errors.
  Template(std::string_view source, std::string origin);

  // Whatever stops it, be that raise_exception(), a missing value or a limit, is a UsageError.
  Text render(const Dict& variables, std::time_t now) const;

 private:
  std::string origin_;
  std::shared_ptr<const Node> root_;
};

}  // namespace hotrow::jinja

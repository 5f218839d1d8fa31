#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/base/file.h"

namespace hotrow::hub {

// The last reply in a chain of redirects.
struct HttpReply {
  long status = 0;                             // 0: none came
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string failure;                         // why the transfer broke off; empty if it did not

  bool has_content() const { return status == 200 || status == 206; }
  std::string header(const std::string& name) const;  // empty if absent
};

struct HttpGet {
  std::string url;
  uint64_t first_byte = 0;
  long stall_seconds = 0;
  // Takes each piece of a body for which has_content() holds. What it throws ends the transfer and is passed on.
  std::function<void(const HttpReply&, Bytes)> receive;
};

// Makes GET requests, keeping connections open between them. The token is not sent on a redirect to another origin.
class HttpSession {
 public:
  HttpSession(const std::string& token, const std::string& certificates);
  HttpReply get(const HttpGet& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace hotrow::hub

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/base/file.h"
#include "runtime/hub/settings.h"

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
  std::string range;  // "FIRST-LAST", in bytes; empty for the whole
  long stall_seconds = 0;
  // Takes each piece of a body for which has_content() holds. What it throws ends the transfer and is passed on.
  std::function<void(const HttpReply&, Bytes)> receive;
};

// Makes GET requests to the endpoint, keeping connections open between them. Neither the token nor the login is sent
// on a redirect to another origin.
class HttpSession {
 public:
  explicit HttpSession(const NetworkSettings& settings);
  HttpReply get(const HttpGet& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
  std::string login_;
};

}  // namespace hotrow::hub

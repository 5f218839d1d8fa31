#pragma once

#include <string>

#include "runtime/base/file.h"

// The environment variables that Hugging Face clients share.
namespace hotrow::hub {

Path cache_root();
bool is_offline();

struct NetworkSettings {
  std::string endpoint;      // without a login or a final slash
  std::string login;         // "USER:PASSWORD@" if HF_ENDPOINT has that; never goes into a message
  std::string token;         // may be empty; never goes into a message
  std::string certificates;  // a file of trusted authorities; empty for the system's
  long api_stall_seconds;
  long download_stall_seconds;
};

NetworkSettings network_settings();

}  // namespace hotrow::hub

#pragma once

#include <string>
#include <string_view>

namespace hotrow::app {

// The files in apps/profile/page/ as one page that can load nothing else, with `json` as its data.
std::string profile_page(std::string_view json);

}  // namespace hotrow::app

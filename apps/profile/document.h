#pragma once

#include <nlohmann/json_fwd.hpp>

#include "scheduler/profile/study.h"

// A study as JSON (docs/profile.md). It holds none of the user's text and no paths, so that it can be posted.
namespace hotrow {

// `with_rows` adds the count of every row and neuron.
nlohmann::json describe_study(const Study& study, bool with_rows);

// The same without the rows, and with the heat maps and the sweep that the page draws.
nlohmann::json describe_study_for_page(const Study& study);

}  // namespace hotrow

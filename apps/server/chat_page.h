#pragma once

#include "scheduler/serving/activity.h"

namespace hotrow::app {

// One document, which loads nothing else.
const std::string& chat_page();
// What it polls for.
std::string activity_body(const std::string& model, std::span<const ReportLine> devices,
                          const serving::Activity::View& view);

}  // namespace hotrow::app

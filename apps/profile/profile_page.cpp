#include "apps/profile/profile_page.h"

#include "apps/web/embedded_page.h"

HOTROW_EMBED(hotrow_page_html, "profile/page/page.html");
HOTROW_EMBED(hotrow_page_css, "profile/page/page.css");
HOTROW_EMBED(hotrow_page_charts, "profile/page/charts.js");
HOTROW_EMBED(hotrow_page_js, "profile/page/page.js");

namespace hotrow::app {

std::string profile_page(std::string_view json) {
  return fill_page(hotrow_page_html, hotrow_page_css, std::string(hotrow_page_charts) + hotrow_page_js, json);
}

}  // namespace hotrow::app

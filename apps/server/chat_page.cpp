#include "apps/server/chat_page.h"

#include "apps/web/embedded_page.h"
#include "runtime/base/json.h"

HOTROW_EMBED(hotrow_chat_html, "server/page/page.html");
HOTROW_EMBED(hotrow_chat_css, "server/page/page.css");
HOTROW_EMBED(hotrow_chat_markdown, "server/page/markdown.js");
HOTROW_EMBED(hotrow_chat_activity, "server/page/activity.js");
HOTROW_EMBED(hotrow_chat_js, "server/page/chat.js");

namespace hotrow::app {
namespace {

Json percents(std::span<const float> shares) {
  Json list = Json::array();
  for (const float share : shares) list.push_back(std::lround(100 * share));
  return list;
}

}  // namespace

const std::string& chat_page() {
  static const std::string page = fill_page(hotrow_chat_html, hotrow_chat_css,
                                            std::string(hotrow_chat_markdown) + hotrow_chat_activity + hotrow_chat_js);
  return page;
}

std::string activity_body(const std::string& model, std::span<const ReportLine> devices,
                          const serving::Activity::View& view) {
  Json body = {{"model", model}, {"tokens", view.tokens}, {"cpu_bytes", view.cpu_bytes}, {"gpu_bytes", view.gpu_bytes}};
  for (const ReportLine& line : devices) body["devices"].push_back({{"topic", line.topic}, {"text", line.text}});
  for (const serving::Activity::LayerView& layer : view.layers)
    body["layers"].push_back(
        {{"experts", layer.has_experts}, {"heat", percents(layer.heat)}, {"on_gpu", percents(layer.on_gpu)}});
  return dump_json(body);
}

}  // namespace hotrow::app

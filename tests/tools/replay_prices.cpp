// Scores a pack of experts under each rule of prices, with room on the card for some of each layer's experts.
#include <fmt/core.h>

#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "scheduler/engine/engine.h"
#include "tests/support/split_checks.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr size_t context = 512;

std::vector<float> exact_logits(const std::string& source, std::span<const Token> tokens) {
  Reporter silent;
  EngineRequest request{.model = {source}, .devices = {DeviceRequest::Kind::cpu}, .context = context};
  request.model.exact = true;
  Engine engine(request, silent);
  const size_t size = engine.model().config.vocabulary;
  std::vector<float> logits(tokens.size() * size);
  for (size_t first = 0; first < tokens.size(); first += context) {
    engine.decoder().state().release();
    engine.decoder().feed(tokens.subspan(first, context), Reading::selected,
                          std::span(logits).subspan(first * size, context * size));
  }
  return logits;
}

void compare_prices(const std::vector<std::string>& arguments) {
  Reporter silent;
  const Engine engine({.model = {arguments[1]}, .devices = {DeviceRequest::Kind::cpu}, .context = context}, silent);
  const Model& model = engine.model();
  if (!model.packing || !model.config.has_router()) throw std::invalid_argument("PACK must be a pack with experts");
  const std::string text = read_file(arguments[2], GiB);
  require_utf8(text, arguments[2]);
  std::vector<Token> tokens = engine.tokenizer().encode(text);
  tokens.resize(std::min<size_t>(tokens.size(), std::stoul(arguments[3])) / context * context);
  const std::vector<float> reference = exact_logits(arguments[0], tokens);

  const std::pair<const char*, DevicePrices> rules[] = {
      {"one price", {}},
      {"by device", {.rule = DevicePrices::by_device, .nudge = model.packing->nudge}},
      {"a server's", {.rule = DevicePrices::except_experts}}};
  for (const auto& [name, prices] : rules) {
    Placement placement = place_experts(model, context, std::stoul(arguments[4]));
    placement.prices = prices;
    placement.prices.cpu = SkipBudget(model, placement).cpu_price();
    const PricedOutcome outcome = replay_prices(engine.team(), model, placement, tokens, reference);
    fmt::print("{:10}: KL {:.4f}; {:.1f} MB a token on the CPU and {:.0f} on the GPU; {:.1f}% missed, nudge {:.2g}\n",
               name, outcome.kl, outcome.cpu_bytes / 1e6, outcome.gpu_bytes / 1e6, 100 * outcome.miss_share,
               prices.nudge);
  }
}

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  return hotrow::test::run_tool(argc, argv, 5, "SOURCE PACK TEXT_FILE TOKENS FRAMES_PER_LAYER",
                                hotrow::test::compare_prices);
}

// Records a model's router choices on a text, and simulates moving experts against keeping a fixed set.
#include <fmt/core.h>

#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "scheduler/engine/engine.h"
#include "tests/support/split_checks.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

// Sees one token at a time, so the choices arrive as [tokens, layers, experts_used].
struct RouterTrace final : ProductObserver {
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> /*uses*/) override {
    if (product.to == Port::neurons && product.ffn == 0) choices.push_back({static_cast<uint32_t>(expert)});
  }
  std::vector<ExpertChoice> choices;
};

void replay_experts(const std::vector<std::string>& arguments) {
  constexpr size_t context = 512;
  Reporter silent;
  const Engine engine({.model = {arguments[0]}, .devices = {DeviceRequest::Kind::cpu}}, silent);
  const Model& model = engine.model();
  const std::string text = read_file(arguments[1], GiB);
  require_utf8(text, arguments[1]);
  std::vector<Token> tokens = engine.tokenizer().encode(text);
  tokens.resize(std::min<size_t>(tokens.size(), std::stoul(arguments[2])));
  cpu::Device device(engine.team(), model, context, 1);
  RouterTrace trace;
  device.set_observer(&trace);
  for (size_t i = 0; i < tokens.size(); ++i) device.run({{&tokens[i], 1}, i % context});
  for (const bool moving : {false, true}) {
    const ExpertOutcome outcome = simulate_experts(model, trace.choices, std::stoul(arguments[3]), moving);
    fmt::print("{}: {:.1f}% of expert reads on the GPU, {:.2f} moves and {:.3f} ms (simulated) a token\n",
               moving ? "moving" : "fixed ", 100 * outcome.hit_share, outcome.moves_per_token,
               1e3 * outcome.seconds_per_token);
  }
}

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  return hotrow::test::run_tool(argc, argv, 4, "MODEL TEXT_FILE TOKENS FRAMES_PER_LAYER", hotrow::test::replay_experts);
}

// Prints the KL between the CPU and a split that replays its choices, with a share of the weights on the GPU.
#include <fmt/core.h>

#include "scheduler/engine/engine.h"
#include "tests/standin/fixture.h"
#include "tests/support/split_checks.h"
#include "tests/tools/tool.h"

int main(int argc, char** argv) {
  using namespace hotrow;
  return test::run_tool(argc, argv, 3, "MODEL SHARE TEXT", [](const auto& arguments) {
    Reporter silent;
    const Engine cpu({.model = {arguments[0]}, .devices = {DeviceRequest::Kind::cpu}}, silent);
    const std::vector<Token> tokens = cpu.tokenizer().encode(arguments[2]);
    const auto context = test::open_gpu({.sm_count = 2});
    SplitBackend split(*context, cpu.team(), cpu.model(),
                       test::place_share(cpu.model(), tokens.size(), std::stod(arguments[1])));
    const double kl = test::replayed_divergence(cpu.team(), cpu.model(), split, tokens);
    const Traffic traffic = split.traffic();
    fmt::print(R"({{"kl": {}, "tokens": {}, "gpu_share_of_reads": {}, "experts_moved": {}}})"
               "\n",
               kl, tokens.size(), static_cast<double>(traffic.gpu_bytes) / static_cast<double>(traffic.bytes()),
               split.experts_moved());
  });
}

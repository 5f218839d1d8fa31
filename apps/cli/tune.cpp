#include <fmt/core.h>

#include "apps/cli/commands.h"
#include "runtime/base/json.h"

namespace hotrow::app {

void tune_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  EngineRequest request{.devices = {.kind = DeviceRequest::Kind::cuda, .measure_again = true}};
  bool exhaustive = false, json = false;
  flags.add_engine(request);
  flags.add("exhaustive", exhaustive, "try every configuration of every algorithm, not just the heuristic's best");
  flags.add("json", json, "print the result as JSON");
  if (!flags.parse(arguments)) return;
  if (request.devices.kind != DeviceRequest::Kind::cuda)
    throw UsageError("only a GPU can be tuned", "leave out --device");

  Engine engine(request, reporter);
  reporter.show(engine.report());
  gpu::Device& device = engine.devices().split()->gpu();
  const gpu::PrefillPath& path = device.prefill_path();
  if (path.prefers_own) {
    if (json) return print_json({{"cache", nullptr}, {"type", "int8"}, {"searched", 0}, {"shapes", Json::array()}});
    return print("hotrow's own kernels multiply this model's prompts, and need no tuning\n");
  }
  if (!path.library) throw Error("there is nothing to tune: " + path.reason, "hotrow's own kernels need no tuning");

  Json shapes = Json::array();
  std::string table = fmt::format("{:>7} {:>7} {:>7} {:>11} {:>6} {:>14} {:>9}\n", "outputs", "tokens", "inputs",
                                  "candidates", "wrong", "heuristic, us", "best, us");
  size_t searched = 0;
  for (const gpu::TunedGemm& tuned : device.tune(exhaustive, reporter)) {
    const gpu::Gemm& gemm = tuned.gemm;
    shapes.push_back({{"outputs", gemm.m},
                      {"tokens", gemm.n},
                      {"inputs", gemm.k},
                      {"candidates", tuned.candidates},
                      {"wrong", tuned.wrong},
                      {"heuristic_s", tuned.heuristic_seconds},
                      {"best_s", tuned.best_seconds}});
    if (tuned.candidates == 0) continue;
    ++searched;
    table += fmt::format("{:7} {:7} {:7} {:11} {:6} {:14.1f} {:9.1f}\n", gemm.m, gemm.n, gemm.k, tuned.candidates,
                         tuned.wrong, 1e6 * tuned.heuristic_seconds, 1e6 * tuned.best_seconds);
  }
  const std::string cache = path.cache->path();
  if (json)
    return print_json(
        {{"cache", cache}, {"type", name_of(path.kernel->number)}, {"searched", searched}, {"shapes", shapes}});
  print(fmt::format("{}{} shapes searched and {} known already, in {}\n", searched > 0 ? table : "", searched,
                    shapes.size() - searched, cache));
}

}  // namespace hotrow::app

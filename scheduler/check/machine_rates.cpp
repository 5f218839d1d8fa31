#include "scheduler/check/machine_rates.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>

#include "cpu/device.h"
#include "gpu/driver/bandwidth.h"
#include "gpu/driver/memory.h"
#include "runtime/base/memo.h"
#include "runtime/decoder/decoder.h"
#include "scheduler/check/random_model.h"

namespace hotrow {
namespace {

// Well over the last cache of either device.
constexpr uint64_t measured_bytes = 384 * MiB;

double best_seconds(FunctionRef<void()> work) {
  double fastest = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    const double start = now_seconds();
    work();
    fastest = std::min(fastest, now_seconds() - start);
  }
  return fastest;
}

double cpu_products_per_second(cpu::Team& team) {
  const RandomModel random(R"({"model_type": "llama", "hidden_size": 2048, "intermediate_size": 2048, "vocab_size": 64,
                               "num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 4})",
                           {.mix = {{0, 0, 1}}});
  const Model& model = random.model();
  const std::vector<Token> tokens(96);
  cpu::Device cpu(team, model, tokens.size(), tokens.size());
  const double seconds = best_seconds([&] { Decoder(model.config, cpu).prefill(tokens); });
  return static_cast<double>(model.config.layer_weights() * tokens.size()) / seconds;
}

std::optional<MachineRates> read_rates(const Memo& memo) {
  MachineRates rates{.measured = true};
  std::istringstream text(memo.read());
  for (double* rate : {&rates.cpu_products_per_second, &rates.cpu_bytes_per_second, &rates.gpu_bytes_per_second,
                       &rates.stream_bytes_per_second}) {
    if (!(text >> *rate) || *rate < 1e6) return std::nullopt;
  }
  return rates;
}

}  // namespace

double stream_bandwidth(cpu::Team& team, Bytes memory) {
  const size_t task_words = std::min(MiB, memory.size() / 256 * 256) / sizeof(uint32_t);
  if (task_words == 0) return 0;
  const size_t tasks = std::min(memory.size(), GiB) / sizeof(uint32_t) / task_words;
  const auto* words = reinterpret_cast<const uint32_t*>(memory.data());
  const double seconds = best_seconds([&] {
    team.run(tasks, [&](size_t task, size_t /*thread*/) { team.kernels().sum(words + task * task_words, task_words); });
  });
  return static_cast<double>(tasks * task_words * sizeof(uint32_t)) / seconds;
}

MachineRates measure_rates(gpu::Context& context, cpu::Team& team, uint64_t bytes) {
  const size_t pieces = bytes / MiB, tile_pieces = divide_up(pieces, 12);
  const Buffer<std::byte> host(pieces * MiB);
  const gpu::PinnedBuffer tile(context, tile_pieces * MiB, "measuring the bus");
  const gpu::DeviceBuffer card(context, pieces * MiB, "measuring the card");
  team.run(pieces, [&](size_t piece, size_t /*thread*/) { std::memset(&host[piece * MiB], 1, MiB); });
  const double gathering_seconds = best_seconds([&] {
    for (size_t first = 0; first < pieces; first += tile_pieces) {
      team.run(std::min(tile_pieces, pieces - first), [&](size_t piece, size_t /*thread*/) {
        std::memcpy(tile.host(piece * MiB), &host[(first + piece) * MiB], MiB);
      });
    }
  });
  gpu::Stream stream(context);
  const double bus = gpu::copy_bandwidth(context, stream, card.device(), {tile.host(), tile.size()});
  return {.cpu_products_per_second = cpu_products_per_second(team),
          .cpu_bytes_per_second = stream_bandwidth(team, host.span()),
          .gpu_bytes_per_second =
              gpu::read_bandwidth(context, stream, {card.device(), card.size()}, card.device<uint32_t>()),
          .stream_bytes_per_second = std::min(bus, static_cast<double>(host.size()) / gathering_seconds),
          .measured = true};
}

MachineRates kept_rates(std::string_view cpu_name, gpu::Context& context, cpu::Team& team, uint64_t budget,
                        bool measure_again) {
  if (budget < measured_bytes) return MachineRates::usual(team.threads());
  const Memo memo{.kind = "machines",
                  .key = fmt::format("{}, {}, {} threads, {}", cpu_name, team.kernels().name, team.threads(),
                                     context.facts().name)};
  if (measure_again || !read_rates(memo)) {
    const MachineRates rates = measure_rates(context, team, measured_bytes);
    memo.write(fmt::format("{:.3g} {:.3g} {:.3g} {:.3g}\n", rates.cpu_products_per_second, rates.cpu_bytes_per_second,
                           rates.gpu_bytes_per_second, rates.stream_bytes_per_second));
  }
  return read_rates(memo).value_or(MachineRates::usual(team.threads()));
}

}  // namespace hotrow

#include "scheduler/packing/predictors.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "cpu/machine/isa.h"
#include "predictor/calibration/builtin_text.h"
#include "runtime/loading/model_folder.h"
#include "runtime/model/documents.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

// Few of its neurons ever fire, so a predictor saves reads in every layer; and the most in the last.
Model sparse_relu_model(const Path& folder) {
  write_tiny_model(folder, {.layers = 4, .width = 64, .neurons = 256, .max_context = 32, .activation = "relu"});
  Model model = open_model_folder(folder);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    std::vector<float>& bias =
        std::get<SourceMatrix>(model.matrices(model.config.specs[layer].gate_up())[0]).parts[0].bias;
    bias.assign(256, -100);
    std::fill_n(bias.begin(), 128 >> layer, 0.F);
  }
  return model;
}

TEST_CASE("predictors that do not pay are dropped by halves, the least useful first") {
  const TemporaryFolder folder;
  const Model source = sparse_relu_model(folder.path() / "source");
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  Reporter silent;
  const Tokenizer tokenizer = read_tokenizer(source);
  Passages calibration(calibration_passages(), tokenizer, source.config);
  Passages held_out(scoring_passages(), tokenizer, source.config);
  const Survey survey(team, source, calibration, held_out, folder.path(), silent);
  Draft draft(team, source, survey, {}, folder.path());
  draft.choose({.read = 0.003}, [](size_t /*layers*/) {});
  Predictors predictors(team, source, draft, calibration, held_out, UINT64_MAX, folder.path(), silent);

  const auto predicted_layers = [&] {
    std::string layers;
    for (const Layer& layer : draft.model().layers) layers += layer.neurons ? 'x' : '-';
    return layers;
  };
  const Trial plain{{.kl = 0.04, .bits_read = 4}}, better{{.kl = 0.04, .bits_read = 3}};
  const std::optional<Trial> too_large, too_lossy = Trial{{.kl = 0.06, .bits_read = 3}};
  std::string tried;
  const auto choose = [&](std::vector<std::optional<Trial>> outcomes) {
    tried.clear();
    size_t next = 0;
    const auto search = [&] {
      tried += predicted_layers() + ' ';
      return outcomes.at(next++);
    };
    return predictors.choose(plain, 0.05, search).bits_read;
  };

  CHECK(choose({too_lossy, better}) == better.bits_read);
  CHECK(tried == "xxxx --xx ");
  CHECK(predicted_layers() == "--xx");

  CHECK(choose({too_large, too_lossy, plain}) == plain.bits_read);
  CHECK(tried == "xxxx --xx ---x ");
  CHECK(predicted_layers() == "----");
}

}  // namespace
}  // namespace hotrow::test

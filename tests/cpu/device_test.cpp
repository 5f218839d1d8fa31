#include "cpu/device.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "cpu/machine/isa.h"
#include "runtime/decoder/decoder.h"
#include "runtime/loading/model_folder.h"
#include "tests/support/allocations.h"
#include "tests/support/generated_model.h"
#include "tests/support/helpers.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

constexpr size_t text_length = 41;  // more tokens than one task of attention or of the head takes

struct Specimen {
  Specimen(const char* label, const TinyShape& shape) : name(label) {
    write_tiny_model(folder.path(), shape);
    source = open_model_folder(folder.path());
    packed = pack_tiny_model(folder.path(), folder.path() / "packed.hotrow", {.max_kl = 0.002});
  }

  Model packed_at(float lambda) const {
    Model model = packed;
    model.packing->lambda = lambda;
    return model;
  }

  std::string name;
  TemporaryFolder folder;
  Model source, packed;
};

const std::deque<Specimen>& specimens() {
  static std::deque<Specimen> all;
  if (all.empty()) {
    all.emplace_back("dense", TinyShape{.vocabulary = 1100, .max_context = 64, .biases = true});
    all.emplace_back("experts", TinyShape{.max_context = 64, .experts = 5, .experts_used = 3});
    all.emplace_back("recurrent", TinyShape{.max_context = 64, .delta_heads = 3});
    // Rows so long that threads share them by strips.
    all.emplace_back(
        "wide", TinyShape{.layers = 1, .width = 24, .neurons = 4130, .max_context = text_length, .tied_head = true});
  }
  return all;
}

struct Setting {
  size_t batch = text_length;
  Reading reading = Reading::selected;
  size_t threads = 1;
  const cpu::Kernels* kernels = &cpu::choose_kernels("auto");
};

struct Outcome {
  std::vector<float> logits;  // [text_length, vocabulary]
  double bits_read = 0;
};

Outcome run(const Model& model, const Setting& setting) {
  cpu::Team team(*setting.kernels, setting.threads);
  cpu::Device device(team, model, text_length, setting.batch);
  Outcome outcome{std::vector<float>(text_length * model.config.vocabulary, NAN)};
  Decoder(model.config, device).feed(random_tokens(text_length, 256, 1), setting.reading, outcome.logits);
  outcome.bits_read = device.traffic().bits_per_weight(model.config.active_layer_weights());
  return outcome;
}

// The relative error that three tokens in four stay under. Rounding may send the others to another expert.
double error_between(const Outcome& actual, const Outcome& expected) {
  const size_t size = expected.logits.size() / text_length;
  std::vector<double> errors;
  for (size_t t = 0; t < text_length; ++t) {
    errors.push_back(relative_error({&actual.logits[t * size], size}, {&expected.logits[t * size], size}));
    if (!(errors.back() < 0.5)) return errors.back();
  }
  std::sort(errors.begin(), errors.end());
  return errors[text_length * 3 / 4];
}

TEST_CASE("source weights give the same logits for any batch size, thread count and ISA") {
  for (const Specimen& specimen : specimens()) {
    const Outcome expected = run(specimen.source, {.kernels = &cpu::scalar_kernels});
    CHECK(expected.bits_read == 16);
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      for (const auto& [batch, threads] : {std::pair<size_t, size_t>(1, 3), {1, 16}, {7, 2}, {text_length, 8}}) {
        const Setting setting{batch, Reading::selected, threads, kernels};
        INFO(specimen.name, ", ", std::string(kernels->name), ", batches of ", setting.batch);
        CHECK(error_between(run(specimen.source, setting), expected) < 1e-3);
      }
    }
  }
}

TEST_CASE("reading every row, the gathered, batched and prefill paths are all close to the source") {
  for (const Specimen& specimen : specimens()) {
    const Outcome expected = run(specimen.source, {});
    Model model = specimen.packed_at(0);
    for (const size_t threads : {1, 3, 8, 16}) {
      INFO(specimen.name, " on ", threads, " threads");
      const Outcome gathered = run(model, {.batch = 1, .threads = threads});
      const Outcome batched = run(model, {.batch = 21, .threads = threads});
      CHECK(error_between(gathered, expected) < 0.06);
      CHECK(error_between(batched, expected) < 0.06);
      CHECK(error_between(gathered, batched) < 0.03);
      for (const bool merge : {false, true}) {
        model.packing->prefill_merges_planes = merge;
        CHECK(error_between(run(model, {text_length, Reading::every_row, threads}), expected) < (merge ? 0.07 : 0.06));
      }
    }
  }
}

TEST_CASE("with rows skipped, a batch selects what single tokens do") {
  for (const Specimen& specimen : specimens()) {
    const Model model = specimen.packed_at(0.003F);
    const Outcome batched = run(model, {});
    CHECK(batched.bits_read < 0.8 * run(specimen.packed_at(0), {}).bits_read);
    CHECK(error_between(batched, run(specimen.source, {})) < 0.15);
    for (const size_t threads : {1, 3, 8, 16}) {
      INFO(specimen.name, " on ", threads, " threads");
      for (const size_t batch : {size_t{1}, size_t{2}, size_t{5}, cpu::max_shared_uses}) {
        CAPTURE(batch);
        const Outcome gathered = run(model, {.batch = batch, .threads = threads});
        CHECK(error_between(gathered, batched) < 0.04);
        CHECK(gathered.bits_read == doctest::Approx(batched.bits_read).epsilon(0.005));
      }
    }
  }
}

TEST_CASE("with rows of every precision, one token, a few and a batch give the same logits on every ISA") {
  const GeneratedModel generated({.layers = 1, .width = 192, .neurons = 330, .max_context = 64}, {.branch_rms = 0.6F});
  const Outcome expected = run(generated.model(), {.kernels = &cpu::scalar_kernels});
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    for (const auto& [batch, threads] : {std::pair<size_t, size_t>(1, 1), {1, 3}, {5, 2}, {text_length, 2}}) {
      const Setting setting{batch, Reading::selected, threads, kernels};
      INFO(std::string(kernels->name), ", batches of ", setting.batch);
      const Outcome outcome = run(generated.model(), setting);
      CHECK(error_between(outcome, expected) < 0.04);
      CHECK(outcome.bits_read == doctest::Approx(expected.bits_read).epsilon(0.005));
    }
  }
}

TEST_CASE("a packed model gives nearly the same logits on every ISA") {
  for (const Specimen& specimen : specimens()) {
    const Model model = specimen.packed_at(0);
    for (Setting setting : {Setting{.batch = 1}, Setting{.reading = Reading::every_row}}) {
      const Outcome expected = run(model, setting);
      const auto supported = cpu::supported_kernels();
      for (const cpu::Kernels* kernels : std::span(supported).subspan(1)) {
        INFO(specimen.name, ", ", std::string(kernels->name), ", batches of ", setting.batch);
        setting.kernels = kernels;
        CHECK(error_between(run(model, setting), expected) < 0.02);
      }
    }
  }
}

TEST_CASE("prefill and the first positions read every row, whatever the threshold") {
  const Specimen& specimen = specimens().front();
  const Model all = specimen.packed_at(0), few = specimen.packed_at(0.3F);
  CHECK((run(few, {.reading = Reading::every_row}).logits == run(all, {.reading = Reading::every_row}).logits));
  for (const size_t batch : {size_t{1}, text_length}) {
    const std::vector<float> a = run(all, {batch}).logits, b = run(few, {batch}).logits;
    const size_t first_change = std::mismatch(a.begin(), a.end(), b.begin()).first - a.begin();
    CHECK(first_change / all.config.vocabulary == sink_positions);
  }
}

TEST_CASE("prefill gives exactly the same logits however it is cut, which a server's cache relies on") {
  for (const Specimen& specimen : specimens()) {
    for (const Model* model : {&specimen.source, &specimen.packed}) {
      if (!model->packing && specimen.name == "experts") continue;  // an expert's kernel depends on its uses
      const Outcome whole = run(*model, {text_length, Reading::every_row});
      for (const size_t batch : {11, 15}) {
        INFO(specimen.name, model->packing ? ", packed" : "", ", batches of ", batch);
        CHECK((run(*model, {batch, Reading::every_row}).logits == whole.logits));
      }
      for (const size_t threads : {1, 3}) {  // one takes whole experts, and three take strips of them
        const Setting setting{.batch = text_length, .reading = Reading::every_row, .threads = threads};
        CHECK_MESSAGE((run(*model, setting).logits == whole.logits), specimen.name);
      }
    }
  }
}

TEST_CASE("a prompt's earlier tokens skip the last FFN, which changes nothing of its logits") {
  for (const Specimen& specimen : specimens()) {
    const Model& model = specimen.packed;
    cpu::Team team(cpu::choose_kernels("auto"), 1);
    cpu::Device device(team, model, text_length, text_length);
    const std::vector<Token> tokens = random_tokens(text_length, 256, 1);
    const auto last_logits_and_bytes = [&](size_t predictions) {
      std::vector<float> logits(predictions * model.config.vocabulary);
      const Traffic before = device.traffic();
      Decoder(model.config, device).feed(tokens, Reading::every_row, logits);
      logits.erase(logits.begin(), logits.end() - static_cast<ptrdiff_t>(model.config.vocabulary));
      return std::pair(logits, (device.traffic() - before).layer_bytes);
    };
    const auto all = last_logits_and_bytes(text_length), last = last_logits_and_bytes(1);
    INFO(specimen.name);
    CHECK(relative_error(last.first, all.first) < 1e-6);
    if (!model.config.specs.back().parallel_branches) CHECK(last.second < all.second);
  }
}

TEST_CASE("a run on several threads repeats exactly") {
  for (const Specimen& specimen : specimens()) {
    const Setting setting{.batch = 1, .threads = 3};
    CHECK_MESSAGE((run(specimen.packed, setting).logits == run(specimen.packed, setting).logits), specimen.name);
  }
}

TEST_CASE("a restarted decoder forgets its history") {
  const Model& model = specimens().front().packed;
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  cpu::Device device(team, model, text_length, 16);
  Decoder decoder(model.config, device);
  const auto logits_after = [&](size_t count, unsigned seed) {
    decoder.state().release();
    decoder.prefill(random_tokens(count, 256, seed));
    const std::span<const float> logits = decoder.decode(1);
    return std::vector(logits.begin(), logits.end());
  };
  const std::vector<float> first = logits_after(9, 1);
  CHECK((logits_after(text_length - 1, 2) != first));
  CHECK(contains(error_of([&] { decoder.decode(1); }), "42 tokens do not fit the context of 41"));
  CHECK((logits_after(9, 1) == first));
  CHECK(contains(error_of([&] { decoder.decode(1100); }), "token 1100 is outside"));
}

TEST_CASE("prefill and decode allocate nothing") {
  const std::vector<Token> tokens = random_tokens(text_length / 2, 256, 1);
  for (const Specimen& specimen : specimens()) {
    for (const Model* model : {&specimen.source, &specimen.packed}) {
      const size_t at_start = allocation_count();
      cpu::Team team(cpu::choose_kernels("auto"), 2);
      cpu::Device device(team, *model, text_length, 16);
      Decoder decoder(model->config, device);
      const size_t loaded = allocation_count();
      decoder.prefill(tokens);
      for (const Token token : tokens) decoder.decode(token);
      const size_t at_end = allocation_count();
      CHECK(loaded > at_start);  // the counter works
      CHECK_MESSAGE(at_end == loaded, specimen.name);
    }
  }
}

}  // namespace
}  // namespace hotrow::test

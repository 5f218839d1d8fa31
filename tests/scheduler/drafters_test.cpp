// Drafts from a model or an MTP head: what is sampled, how much is accepted, and what a rejection leaves behind.
#include <doctest/doctest.h>

#include <cmath>

#include "cpu/device.h"
#include "cpu/machine/isa.h"
#include "runtime/generation/session.h"
#include "scheduler/plan/draft_planner.h"
#include "tests/support/drafts.h"
#include "tests/support/generated_model.h"
#include "tests/support/hashed_cache.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

constexpr size_t chain_vocabulary = 256, chain_letters = 4;
using Transitions = std::array<std::array<double, chain_letters>, chain_letters>;
constexpr Transitions true_chain = {
    {{0.1, 0.6, 0.2, 0.1}, {0.05, 0.15, 0.7, 0.1}, {0.3, 0.1, 0.1, 0.5}, {0.4, 0.3, 0.2, 0.1}}};
constexpr Transitions rough_chain = {
    {{0.2, 0.4, 0.2, 0.2}, {0.1, 0.1, 0.5, 0.3}, {0.5, 0.1, 0.1, 0.3}, {0.25, 0.25, 0.25, 0.25}}};
constexpr Transitions useless_chain = {{{1, 0, 0, 0}, {1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 0, 1}}};

// A Markov chain over the first tokens.
class ChainBackend final : public Backend {
 public:
  explicit ChainBackend(const Transitions& chain) : chain_(chain), cache_(bare_layout({.context = 512})) {}

  KvCache& cache() const override { return cache_; }
  size_t max_batch() const override { return 64; }
  Traffic traffic() const override { return {}; }

  void run(const Batch& batch) override {
    cache_.begin(batch);
    ++batches;
    const size_t rows = batch.logits.size() / chain_vocabulary, first = batch.tokens.size() - rows;
    std::ranges::fill(batch.logits, -INFINITY);
    for (size_t row = 0; row < rows; ++row) {
      float* logits = &batch.logits[row * chain_vocabulary];
      for (size_t next = 0; next < chain_letters; ++next)
        logits[next] = static_cast<float>(std::log(chain_[batch.tokens[first + row]][next]));
      if (row + 1 < rows) logits[batch.tokens[first + row + 1]] += lenience;
    }
  }

  size_t batches = 0;
  float lenience = 0;  // a wrong rule of acceptance: it favours the draft token by so many nats

 private:
  Transitions chain_;
  mutable KvCache cache_;
};

enum class DrafterKind { none, lookup, model, head };

struct ChainRig {
  explicit ChainRig(DrafterKind kind, const Transitions& drafters_chain = rough_chain)
      : drafter(drafters_chain),
        drafted(backend, chain_vocabulary, drafter, bare_drafter(chain_vocabulary, kind == DrafterKind::head, 1)) {
    if (kind == DrafterKind::lookup) speculation = speculate_by_lookup(linear_costs(0.001F));
    if (kind >= DrafterKind::model) speculation = speculate_by_model(drafted);
  }

  Turn answer(uint64_t seed, float temperature) {
    const SamplerOptions sampling{.temperature = temperature, .top_p = 1, .min_p = 0, .seed = seed};
    return Session(model, tokenizer, decoder, speculation)
        .answer(
            {.tokens = {0, 0}}, {.sampling = sampling, .max_tokens = 400}, [](const Reply&) {}, [] { return false; });
  }

  // Of 12,000 sampled transitions against the true chain's, with 12 degrees of freedom.
  double chi_squared(float temperature) {
    Transitions counts{};
    for (uint64_t seed = 0; seed < 30; ++seed) {
      const Turn turn = answer(seed, temperature);
      accepted += turn.ending.accepted_tokens;
      for (size_t i = 1; i < turn.tokens.size(); ++i) ++counts[turn.tokens[i - 1]][turn.tokens[i]];
    }
    double statistic = 0;
    for (size_t from = 0; from < chain_letters; ++from) {
      double all = 0, weights = 0;
      for (size_t to = 0; to < chain_letters; ++to) {
        all += counts[from][to];
        weights += std::pow(true_chain[from][to], 1 / temperature);
      }
      for (size_t to = 0; to < chain_letters; ++to) {
        const double expected = all * std::pow(true_chain[from][to], 1 / temperature) / weights;
        statistic += std::pow(counts[from][to] - expected, 2) / expected;
      }
    }
    return statistic;
  }

  Tokenizer tokenizer = Tokenizer::from_json(tiny_tokenizer(), "tiny");
  Model model{.config = {.vocabulary = chain_vocabulary}};
  ChainBackend backend{true_chain};
  ChainBackend drafter;
  FollowedBackend drafted;
  Decoder decoder{model.config, drafted};
  Speculation speculation;
  size_t accepted = 0;
};

TEST_CASE("each drafter keeps the sampled distribution, and a lenient rule of acceptance would be caught") {
  constexpr double one_in_a_thousand = 32.9;
  for (const DrafterKind kind : {DrafterKind::lookup, DrafterKind::model, DrafterKind::head}) {
    for (const float temperature : {0.6F, 1.F, 1.8F}) {
      INFO("drafter ", static_cast<int>(kind), ", temperature ", temperature);
      ChainRig rig(kind), lenient(kind);
      CHECK(rig.chi_squared(temperature) < one_in_a_thousand);
      CHECK(rig.accepted > 1500);
      CHECK((rig.answer(1, temperature).tokens == ChainRig(DrafterKind::none).answer(1, temperature).tokens));
      lenient.backend.lenience = temperature;
      CHECK(lenient.chi_squared(temperature) > one_in_a_thousand);
    }
  }
}

TEST_CASE("a drafter's probabilities are accepted nearly as often as any rule could, and more than its best guess") {
  ChainRig rig(DrafterKind::model);
  std::ranges::fill(std::span(rig.speculation.costs).subspan(3), 100.F);  // one draft token in a pass
  double drafted = 0, accepted = 0, most = 0, by_best_guess = 0, tokens = 0;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Turn turn = rig.answer(seed, 1);
    drafted += static_cast<double>(turn.ending.draft_tokens);
    accepted += static_cast<double>(turn.ending.accepted_tokens);
    for (const Token token : turn.tokens) {
      ++tokens;
      for (size_t to = 0; to < chain_letters; ++to) most += std::min(true_chain[token][to], rough_chain[token][to]);
      by_best_guess += true_chain[token][std::ranges::max_element(rough_chain[token]) - rough_chain[token].begin()];
    }
  }
  CHECK(accepted / drafted > 0.93 * most / tokens);
  CHECK(accepted / drafted > 1.3 * by_best_guess / tokens);
}

TEST_CASE("drafts are long where they are right and cheap, and rare where they are wrong or dear") {
  const auto run = [](const Transitions& chain, float step_cost, float share) {
    ChainRig rig(DrafterKind::model, chain);
    rig.speculation = speculate_by_model(rig.drafted, step_cost, share);
    const Ending ending = rig.answer(1, 1).ending;
    const auto passes = static_cast<double>(rig.backend.batches);
    return std::pair(static_cast<double>(ending.draft_tokens) / passes,
                     static_cast<double>(rig.drafter.batches) / passes);
  };
  CHECK(run(true_chain, 0.05F, 0.1F).first > 5);
  CHECK(run(rough_chain, 0.05F, 0.1F).first > 1.3 * run(rough_chain, 0.1F, 0.4F).first);
  CHECK(run(true_chain, 0.5F, 0.5F).second < 0.01);
  const auto [checked, asked] = run(useless_chain, 0.1F, 0.4F);
  CHECK(checked < 0.25);
  CHECK(asked > 0.03);
  CHECK(asked < 0.4);
}

TEST_CASE("after a rejected draft, a recurrent model's logits are those of a run without drafts") {
  const std::string common = R"("hidden_size": 64, "intermediate_size": 64, "vocab_size": 256, "num_attention_heads": 2,
      "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 256, "num_hidden_layers": 2})";
  cpu::Team team(cpu::choose_kernels("auto"), 1);
  for (const char* family : {R"({"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"],)",
                             R"({"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 8,)",
                             R"({"model_type": "lfm2", "layer_types": ["conv", "full_attention"],)"}) {
    INFO(std::string(family));
    const RandomModel random(family + common, {.branch_rms = 0.5F, .stored_types = {WeightType::f32}});
    Model model = random.model();
    model.exact = true;
    cpu::Device device(team, model, {.context = 128, .sequences = 2, .draft_states = usual_draft_states}, 16);
    Decoder plain(model.config, device, 0), drafting(model.config, device, 1);
    const std::vector<Token> text = random_tokens(100, 256, 1);
    std::vector<float> logits(4 * size_t{256});
    for (size_t position = 0, round = 0; position + 4 < text.size(); ++round) {
      const size_t kept = 1 + round % 4;
      std::vector<Token> pass = random_tokens(4, 256, 2 + round);
      std::copy_n(&text[position], kept, pass.begin());
      REQUIRE(drafting.state().room_for_pass() == 4);
      drafting.state().checkpoint(position + 2);  // they compete for the pool
      drafting.state().begin_draft(position + 1);
      drafting.feed(pass, Reading::selected, logits);
      for (size_t row = 0; row < kept; ++row)
        CHECK(relative_error(std::span(logits).subspan(row * 256, 256), plain.decode(pass[row])) < 1e-4);
      position += kept;
      REQUIRE(drafting.state().end_draft(position) == position);
    }
  }
}

TEST_CASE("a pass is priced by the union of its experts") {
  RandomWeights weights = usual_packing;
  weights.with_codes = false;
  const auto cost_of_four = [&](size_t experts, size_t used) {
    const GeneratedModel generated(
        {.layers = 2, .width = 512, .neurons = 2048, .experts = experts, .experts_used = used}, weights);
    return pass_seconds(generated.model(), nullptr, 4) / pass_seconds(generated.model(), nullptr, 1);
  };
  CHECK(cost_of_four(0, 0) == doctest::Approx(1 + 3 * CostModel().cpu_further_token_share));
  CHECK(cost_of_four(8, 8) == doctest::Approx(cost_of_four(0, 0)));
  CHECK(cost_of_four(32, 8) > 1.4 * cost_of_four(8, 8));
  CHECK(cost_of_four(256, 8) > 3.4);
  CHECK(cost_of_four(256, 8) < 4);
}

TEST_CASE("a small drafter goes on the card, even at the cost of the model's rows") {
  RandomWeights weights = usual_packing;
  weights.with_codes = false;
  const GeneratedModel model(shape_32b, weights), drafter({16, 1024, 4096, 16, 4, 64, 152064, 8192}, weights);
  const uint64_t budget = plan_drafter_budget(model.model(), drafter.model(), {{4096}, 11 * GiB});
  CHECK(budget < GiB);
  const Plan plan = plan_split(drafter.model(), {{4096}, budget}).value();
  CHECK(plan.gpu_bytes_per_token > 4 * plan.cpu_bytes_per_token);
}

TEST_CASE("a drafter gets no VRAM where the experts that it would displace are worth more") {
  RandomWeights weights = usual_packing;
  weights.with_codes = false;
  const GeneratedModel model(shape_35b_a3b, weights), drafter({16, 1024, 4096, 16, 4, 64, 152064, 8192}, weights);
  CHECK(plan_drafter_budget(model.model(), drafter.model(), {{4096}, 11 * GiB}) == 0);
  CHECK(plan_drafter_budget(model.model(), drafter.model(), {{4096}, 40 * GiB}) > 0);
}

}  // namespace
}  // namespace hotrow::test

#include "scheduler/packing/packer.h"

#include <fmt/core.h>

#include <algorithm>

#include "predictor/calibration/builtin_text.h"
#include "predictor/placement/read_counts.h"
#include "predictor/placement/skip_budget.h"
#include "runtime/base/disk_space.h"
#include "runtime/base/units.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"
#include "scheduler/packing/baseline.h"
#include "scheduler/packing/mtp_encoder.h"
#include "scheduler/packing/rounding_cost.h"
#include "scheduler/packing/tuner.h"
#include "scheduler/packing/work_folder.h"

namespace hotrow {
namespace {

// A model whose rows fit no block type would be exact in Q4_K_M, and int8 inputs alone cost about this.
constexpr double least_default_kl = 0.002;
// Rounding a quantised source again can find the levels that it has, and cost nothing. Then its own rounding stands for
// that of Q4_K_M, up to what that usually costs a small model.
constexpr double usual_baseline_kl = 0.05;

void write_packed_file(cpu::Team& team, const Draft& draft, const Packing& packing, const ReadCounter& counter,
                       const Path& target) {
  Model model = draft.model();
  model.packing = packing;
  ContainerWriter writer(target);
  write_model_description(writer, model);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    write_layer_vectors(writer, model.layers[layer], layer);
    const auto add = [&](const ProductSpec& product, size_t expert) {
      const Buffer<std::byte> copy(draft.section(product, expert).size());
      std::ranges::copy(draft.section(product, expert), copy.data());
      auto matrix = packed_view<PackedMatrix>(copy.span());
      counter.record(product, expert, matrix);
      std::memcpy(copy.data(), &matrix.header, sizeof matrix.header);
      writer.add(matrix_section(product, expert), copy.span());
    };
    // An expert's matrices lie together, so that one read from disk brings them all.
    const std::vector<ProductSpec>& products = model.config.specs[layer].products;
    const size_t experts = std::ranges::max(products, {}, &ProductSpec::matrices).matrices;
    for (size_t expert = 0; expert < experts; ++expert) {
      for (const ProductSpec& product : products) {
        if (expert < model.matrices(product).size()) add(product, expert);
      }
    }
  }
  writer.add(embedding_section, draft.embedding());
  if (!model.config.tied_head) writer.add(head_section, draft.head());
  if (model.mtp) encode_mtp_block(team, *model.mtp, writer);
  model.require_unchanged();
  writer.finish();
}

// A measurement that the work folder keeps.
double remembered(const Path& path, FunctionRef<double()> measure) {
  if (!exists(path)) {
    const double value = measure();
    ContainerWriter writer(path);
    writer.add_value("value", value);
    writer.finish();
  }
  return Container(path).array<double>("value", 1)[0];
}

// Says what the source had lost before packing.
void report_rounding(const Model& source, double kl, double budget, Reporter& reporter) {
  if (is_rounded(source)) {
    reporter.note(fmt::format(
        "{} is quantised: that has already cost an estimated KL of {:.2g}, and the pack's own KL comes on top{}",
        source.name, kl, kl > budget / 10 ? "; if the model was released in 16 bits, pack that instead" : ""));
  } else if (source.documents.contains(gguf_document)) {
    reporter.note(fmt::format("{} holds floats, so no rounding has cost anything yet", source.name));
  }
}

// All that pack_model() does inside its work folder.
void pack_in(const Path& folder, cpu::Team& team, const Model& source, uint64_t fingerprint, const PackOptions& options,
             Passages& calibration, Passages& reference, const Path& target, Reporter& reporter) {
  const Survey survey(team, source, calibration, reference, folder, reporter);
  Packing packing{.source_fingerprint = fingerprint};
  if (is_rounded(source)) {
    packing.source_rounding_kl =
        remembered(folder / "rounding", [&] { return estimate_rounding_kl(team, source, reference, reporter); });
  }
  if (!options.max_kl) {
    const double kl =
        remembered(folder / "baseline", [&] { return measure_baseline_kl(team, source, survey, reference, reporter); });
    packing.baseline_kl = std::max({kl, std::min(packing.source_rounding_kl, usual_baseline_kl), least_default_kl});
  }
  const double budget = options.max_kl.value_or(packing.baseline_kl);
  report_rounding(source, packing.source_rounding_kl, budget, reporter);

  if (source.config.has_router()) packing.nudge = 1;  // so that the drafts' sizes count its section
  Draft draft(team, source, survey, packing, folder);
  DraftScorer scorer(team, source, draft, reference, folder);
  Tuner tuner(draft, scorer, options, budget, reporter);
  const Trial plain = tuner.choose_prices();
  Predictors predictors(team, source, draft, calibration, reference, tuner.most_bytes(), folder, reporter);
  const Trial chosen = tuner.choose_predictors(predictors, plain);
  predictors.apply(false);  // they may not fit a smaller file
  tuner.advise_on_size(plain, chosen.bytes);
  predictors.apply(true);

  ReadCounter counter(draft.model());
  scorer.observe(counter);
  packing.lambda = static_cast<float>(chosen.prices.read);
  packing.kl = chosen.kl;
  packing.bits_read_per_weight = chosen.bits_read;
  const double prefill_kl = scorer.prefill_kl();
  packing.prefill_merges_planes = prefill_kl <= tuner.aim();
  if (source.config.has_router())
    packing.nudge = affordable_nudge(chosen.kl, prefill_kl, [&](float nudge) { return scorer.nudged_kl(nudge); });
  packing.predictors = predictors.scores();
  reporter.progress("measuring quality", 1, 1);
  write_packed_file(team, draft, packing, counter, target);
}

}  // namespace

void pack_model(cpu::Team& team, const Model& source, uint64_t fingerprint, const PackOptions& options,
                const Path& target, Reporter& reporter) {
  require_replaceable(target);
  const Tokenizer tokenizer = read_tokenizer(source);
  Passages calibration(calibration_passages(), tokenizer, source.config);
  Passages reference(scoring_passages(), tokenizer, source.config);

  ModelConfig as_found = source.config;
  as_found.mtp_blocks = source.mtp ? 1 : 0;
  const PackEstimate estimate = estimate_pack(team, as_found, options);
  reporter.note(fmt::format("{}: {}", source.name, describe(estimate)));
  if (estimate.most_bytes > options.memory_bytes && !options.is_default()) {
    reporter.note(fmt::format("this machine has {} for it; --bits sets the size", format_bytes(options.memory_bytes)));
  }
  if (options.before_work) options.before_work(estimate);
  const bool keep = !options.kept_work.empty();
  const Path folder = (keep ? options.kept_work / fmt::format("{:016x}", fingerprint) : target).string() + ".work";
  std::optional<FileLock> lock;  // other targets may share kept work
  if (keep) {
    make_directories(options.kept_work);
    lock.emplace(folder.string() + ".lock", reporter);
  }
  const uint64_t done = prepare_work_folder(folder, fingerprint, source.config.neuron.activation);
  require_disk_space({{absolute(target).parent_path(), estimate.most_bytes},
                      {folder, estimate.work_bytes - std::min(estimate.work_bytes, done)}},
                     "packing");

  try {
    pack_in(folder, team, source, fingerprint, options, calibration, reference, target, reporter);
  } catch (const Unattainable&) {
    // Other options pack under another name in the cache, so nothing would ever remove it.
    if (!keep) remove_all(folder);
    throw;
  }
  if (!keep) remove_all(folder);
}

}  // namespace hotrow

#include "scheduler/packing/packer.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>

#include "cpu/products/dense.h"
#include "predictor/calibration/builtin_text.h"
#include "predictor/placement/read_counts.h"
#include "runtime/base/disk_space.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/loading/gguf_model.h"
#include "runtime/loading/packed_file.h"
#include "runtime/model/documents.h"
#include "scheduler/packing/matrix_encoder.h"
#include "scheduler/packing/mtp_encoder.h"
#include "scheduler/packing/neuron_encoder.h"
#include "scheduler/packing/predictors.h"
#include "scheduler/packing/rounding_cost.h"
#include "scheduler/packing/scorer.h"

namespace hotrow {
namespace {

// The search aims this far under the budget, since other text scores differently from the built-in text.
constexpr double budget_margin = 0.95;

// The options cannot be met, so resuming with them would not help.
class Unattainable : public Error {
 public:
  using Error::Error;
};

double aim_for(const PackOptions& options) { return options.max_kl.value_or(default_max_kl) * budget_margin; }

size_t calibration_tokens() { return calibration_passages().size() * Passages::max_tokens; }

// In the FFNs that may get a predictor.
uint64_t predictable_weights(const ModelConfig& config) {
  uint64_t weights = 0;
  for (size_t layer = 0; layer < config.layers; ++layer) {
    const LayerSpec& spec = config.specs[layer];
    if (can_predict_neurons(config, layer))
      weights += (spec.ffns.front().gated ? 3 : 2) * spec.all_neurons() * spec.width;
  }
  return weights;
}

size_t expected_trials(const ModelConfig& config, const PackOptions& options) {
  return (options.bits ? trials_for_threshold : trials_for_both) + 2 +
         (predictable_weights(config) > 0 ? trials_for_threshold : 0);
}

double dense_products_per_second(cpu::Team& team) {
  constexpr size_t size = 512, tokens = 48;
  const std::vector<BFloat> weights(size * size, to_bfloat(1));
  const Rows inputs(tokens, size), outputs(tokens, size);
  std::vector<MatrixUse> uses;
  for (size_t token = 0; token < tokens; ++token) uses.push_back({inputs[token], outputs[token]});
  double fastest = INFINITY;
  for (int repeat = 0; repeat < 10; ++repeat) {
    const double start = now_seconds();
    cpu::multiply_dense(team, {std::as_bytes(std::span(weights)).data(), WeightType::bf16, size, size}, uses);
    fastest = std::min(fastest, now_seconds() - start);
  }
  return size * size * tokens / fastest;
}

bool holds_damage(const Path& folder) {
  try {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().filename() != "identity" && entry.path().extension() != ".tmp") {
        Container(entry.path()).verify(1, false);
      }
    }
    return false;
  } catch (const Error&) {
    return true;
  }
}

// Keeps the folder only if it holds sound work on this source by this version. Returns the bytes that it holds.
uint64_t prepare_work_folder(const Path& folder, uint64_t fingerprint, Activation activation) {
  const std::string identity = fmt::format("hotrow {} packing {:016x} with activation {}\n", HOTROW_VERSION,
                                           fingerprint, static_cast<int>(activation));
  const Path label = folder / "identity";
  if (exists(label) && (read_file(label, KiB) != identity || holds_damage(folder))) remove_all(folder);
  if (exists(folder) && !exists(label) && !is_empty(folder)) {
    throw Error(fmt::format("{} is in the way, and is not hotrow's work folder", folder.string()),
                "move it, or choose another output file");
  }
  make_directories(folder);
  chmod(folder.c_str(), S_IRWXU);  // it holds a copy of weights that may be private
  if (!exists(label)) write_file_atomically(label, bytes_of(identity));
  uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

[[noreturn]] void refuse_bits(double bits, double least) {
  throw Unattainable(
      fmt::format("--bits {} is too small: this model needs at least {:.2f} bits for each weight", bits, least),
      fmt::format("use --bits {:.2f} or more", std::ceil(least * 100) / 100));
}

// The greatest share of fine rows that keeps the file within `bits`; negative if even none is too many.
double share_for_bits(Draft& draft, double bits) {
  const auto bits_at = [&](double share) {
    draft.choose(share, 0);
    return draft.model().config.bits_per_parameter(packed_file_size(draft.model()));
  };
  if (bits_at(1) <= bits) return 1;
  if (bits_at(0) > bits) return -1;
  double fits = 0;
  for (int halvings = 1; halvings <= 14; ++halvings) {
    if (const double share = fits + std::ldexp(1, -halvings); bits_at(share) <= bits) fits = share;
  }
  return fits;
}

void write_packed_file(cpu::Team& team, const Draft& draft, const Packing& packing, const ReadCounter& counter,
                       const Path& target) {
  Model model = draft.model();
  model.packing = packing;
  ContainerWriter writer(target);
  write_model_description(writer, model);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    write_layer_vectors(writer, model.layers[layer], layer);
    for (const ProductSpec& product : model.config.specs[layer].products) {
      for (size_t expert = 0; expert < model.matrices(product).size(); ++expert) {
        const PackedMatrix::Header& header = model.packed(product, expert).header;
        EncodedMatrix copy{Buffer<std::byte>(section_size(header))};
        std::copy_n(draft.section(product, expert).data(), copy.section.size(), copy.section.data());
        copy.view = lay_out(header, copy.section.data());
        counter.record(product, expert, copy.view);
        writer.add(matrix_section(product, expert), copy.bytes());
      }
    }
  }
  for (const auto& [name, content] : draft.vocabulary().sections()) writer.add(name, content);
  if (model.mtp) encode_mtp_block(team, *model.mtp, writer);
  model.require_unchanged();
  writer.finish();
}

// Says what a smaller file would cost, if this one will not fit the machine or would just spill off its card.
void advise_on_size(Draft& draft, Measure measure, uint64_t bytes, const PackOptions& options, Reporter& reporter) {
  const bool fits = bytes <= options.memory_bytes;
  const uint64_t room = fits ? options.vram_bytes / 10 * 9 : options.memory_bytes;  // the card holds the KV cache too
  if (bytes <= room) return;
  const double bits = std::floor(10 * draft.model().config.bits_per_parameter(room)) / 10;
  const double share = share_for_bits(draft, bits);
  if (fits && share < 0) return;
  const std::string advice = share < 0 ? "no packing would"
                                       : fmt::format("--bits {} would, at KL {:.3f}", bits,
                                                     search_threshold(measure, share, aim_for(options)).kl);
  reporter.note(fmt::format("the packed file ({}) will not fit {} ({}); {}", format_bytes(bytes),
                            fits ? "the GPU" : "this machine's memory", format_bytes(room), advice));
}

Trial choose_settings(Draft& draft, Measure measure, const PackOptions& options) {
  const ModelConfig& config = draft.model().config;
  const double budget = options.max_kl.value_or(default_max_kl), aim = aim_for(options);
  const double share = options.bits ? share_for_bits(draft, *options.bits) : 1;
  if (share < 0) refuse_bits(*options.bits, config.bits_per_parameter(packed_file_size(draft.model())));
  const Trial chosen = options.bits ? search_threshold(measure, share, aim) : search_both(measure, aim);
  if (chosen.kl > aim && (options.max_kl || !options.bits)) {
    throw Unattainable(
        fmt::format("no packing keeps a margin under KL {}: the best measures {:.4f}", budget, chosen.kl),
        fmt::format("use --max-kl {:.2g} or more, or {}", 1.05 * chosen.kl / budget_margin,
                    options.bits ? "a larger --bits" : "run with --exact"));
  }
  return chosen;
}

Trial choose_predictors(Predictors& predictors, Draft& draft, Measure measure, const Trial& plain,
                        const PackOptions& options, Reporter& reporter) {
  const double kl = std::max(aim_for(options), plain.kl);
  const Trial chosen = predictors.choose(plain, kl, [&]() -> std::optional<Trial> {
    const double share = options.bits ? share_for_bits(draft, *options.bits) : plain.fine_share;
    if (share < 0) return std::nullopt;
    return search_threshold(measure, share, kl);
  });
  if (chosen.bits_read < plain.bits_read) {
    reporter.note(fmt::format("neuron predictors cut the bits read from {:.2f} (KL {:.4f}) to {:.2f} (KL {:.4f})",
                              plain.bits_read, plain.kl, chosen.bits_read, chosen.kl));
  }
  return chosen;
}

// Says what the source had lost before packing, and returns that KL.
double report_rounding(cpu::Team& team, const Model& source, Passages& reference, const PackOptions& options,
                       Reporter& reporter) {
  if (!is_rounded(source)) {
    if (source.documents.contains(gguf_document)) {
      reporter.note(fmt::format("{} holds floats, so no rounding has cost anything yet", source.name));
    }
    return 0;
  }
  const double kl = estimate_rounding_kl(team, source, reference, reporter);
  const bool matters = kl > aim_for(options) / 10;
  reporter.note(fmt::format(
      "{} is quantised: that has already cost an estimated KL of {:.2g}, and the pack's own KL comes on top{}",
      source.name, kl, matters ? "; if the model was released in 16 bits, pack that instead" : ""));
  return kl;
}

}  // namespace

PackEstimate estimate_pack(cpu::Team& team, const ModelConfig& config, const PackOptions& options) {
  const uint64_t layer_weights = config.layer_weights(), vocabulary_weights = config.parameters() - layer_weights;
  PackEstimate estimate{.least_bytes = layer_weights / 2 + vocabulary_weights};
  if (options.bits && *options.bits < config.bits_per_parameter(estimate.least_bytes)) {
    refuse_bits(*options.bits, config.bits_per_parameter(estimate.least_bytes + layer_weights / 40));
  }
  // Scales, offsets and exact rows add under 4%, and the tokenizer a few MiB.
  estimate.most_bytes = config.parameters() + config.parameters() / 25 + 16 * MiB;
  // Side matrices take 8.5 bits for each weight, and the projection of per-layer embeddings stays as it is.
  estimate.most_bytes +=
      config.side_weights() / 16 + config.layers * config.per_layer.size * config.width * sizeof(float);
  estimate.work_bytes =
      estimate.most_bytes + (config.layers + 5) * calibration_tokens() * config.residual_floats() * sizeof(float);
  // An FFN as neurons takes at most 10 bits for each weight, with its predictor.
  const uint64_t predictable = predictable_weights(config);
  estimate.most_bytes += predictable / 4;
  estimate.work_bytes += predictable + predictable / 4;
  if (options.bits) {
    const double bytes = *options.bits * static_cast<double>(config.parameters()) / 8;
    estimate.least_bytes = estimate.most_bytes = std::min(estimate.most_bytes, static_cast<uint64_t>(bytes));
  }
  if (config.mtp_blocks > 0) {  // --bits does not count it
    estimate.least_bytes += config.mtp_weights();
    estimate.most_bytes += config.mtp_weights() + config.mtp_weights() / 14;
  }
  // In units of one float product: a trial runs two int8 planes and both heads, and encoding is mostly scalar work.
  const auto active = static_cast<double>(config.active_layer_weights());
  const auto head = static_cast<double>(config.vocabulary * config.width);
  const auto trials = static_cast<double>(expected_trials(config, options));
  const double fitting = config.has_router() ? 2 : 8;  // a token meets few of the experts
  const double products =
      static_cast<double>(calibration_tokens()) *
          (4.8 * active + 2 * head + trials * (0.7 * active + 3 * head) + fitting * static_cast<double>(predictable)) +
      1000 * static_cast<double>(config.parameters());
  estimate.seconds = products / dense_products_per_second(team);
  return estimate;
}

std::string describe(const PackEstimate& estimate) {
  const std::string from =
      estimate.least_bytes < estimate.most_bytes ? format_bytes(estimate.least_bytes) + " to " : "";
  return fmt::format("packing takes about {} and makes a file of {}{}; it needs {} of disk while it runs",
                     format_duration(std::max(1.0, estimate.seconds)), from, format_bytes(estimate.most_bytes),
                     format_bytes(estimate.most_bytes + estimate.work_bytes));
}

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
  if (estimate.most_bytes > options.memory_bytes) {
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

  Draft draft(team, source, calibration, reference, folder, reporter);
  const double rounding_kl = report_rounding(team, source, reference, options, reporter);
  DraftScorer scorer(team, source, draft, reference, folder);
  const size_t all_trials = expected_trials(source.config, options);
  size_t trials = 0;
  const auto measure = [&](double fine_share, double lambda) {
    reporter.progress("measuring quality", std::min(trials++, all_trials - 1), all_trials);
    return scorer.measure(fine_share, lambda);
  };
  Trial chosen;
  try {
    chosen = choose_settings(draft, measure, options);
  } catch (const Unattainable&) {
    // Other options pack under another name in the cache, so nothing would ever remove it.
    if (!keep) remove_all(folder);
    throw;
  }
  draft.choose(chosen.fine_share, static_cast<float>(chosen.lambda));
  Predictors predictors(team, source, draft, std::move(calibration), reference, options.bits, folder, reporter);
  chosen = choose_predictors(predictors, draft, measure, chosen, options, reporter);

  draft.choose(chosen.fine_share, 0);
  const uint64_t bytes = packed_file_size(draft.model());
  predictors.apply(false);  // they may not fit a smaller file
  advise_on_size(draft, measure, bytes, options, reporter);
  predictors.apply(true);

  ReadCounter counter(draft.model());
  draft.choose(chosen.fine_share, static_cast<float>(chosen.lambda));
  scorer.observe(counter);
  const bool merge = scorer.prefill_kl() <= std::max(chosen.kl, aim_for(options));
  reporter.progress("measuring quality", all_trials, all_trials);

  write_packed_file(team, draft,
                    {fingerprint, static_cast<float>(chosen.lambda), chosen.kl, chosen.bits_read, merge, rounding_kl,
                     predictors.scores()},
                    counter, target);
  if (!keep) remove_all(folder);
}

}  // namespace hotrow

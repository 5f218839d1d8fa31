#include "scheduler/engine/drafting.h"

#include <fmt/core.h>

#include "runtime/generation/followed_backend.h"
#include "runtime/generation/model_drafter.h"
#include "runtime/hub/hub.h"
#include "runtime/loading/mtp_head.h"
#include "runtime/model/documents.h"
#include "scheduler/engine/assisted_backend.h"
#include "scheduler/plan/draft_planner.h"
#include "scheduler/store/model_locator.h"
#include "scheduler/store/model_source.h"

namespace hotrow {
namespace {

// Models of one family differ in their padding and their special tokens, which only costs a draft.
constexpr size_t most_differing_tokens = 256;

void require_same_vocabulary(const Tokenizer& models, const Tokenizer& drafters, const std::string& name) {
  size_t differing = 0;
  std::optional<Token> first;
  for (Token token = 0; static_cast<size_t>(token) < std::max(models.size(), drafters.size()); ++token) {
    if (models.piece(token) == drafters.piece(token)) continue;
    ++differing;
    first = first.value_or(token);
  }
  if (differing <= std::min(most_differing_tokens, models.size() / 16)) return;
  throw Error(
      fmt::format("the draft model {} has another vocabulary than the model: {} tokens differ, from number {} on", name,
                  differing, first.value_or(0)),
      "give -md a small model of the same family");
}

Model open_drafter(const std::string& name, const ModelRequest& like, const Model& model, const Tokenizer& tokenizer,
                   cpu::Team& team, Reporter& reporter) {
  const ModelRequest request{.model = name,
                             .refresh = like.refresh,
                             .keep_pages = like.keep_pages,
                             .may_be_head = true,
                             .confirm = like.confirm};
  require_same_vocabulary(tokenizer, open_tokenizer(request, reporter), name);  // before any packing
  Model drafter = open_model(
      team, request, [](const ModelConfig&) {}, reporter);
  if (drafter.layers.empty()) return open_mtp_head(model, drafter);
  if (drafter.config.is_assistant()) layers_lent_to(drafter, model);  // before the model is loaded
  return drafter;
}

// The user did not ask for it, so the model runs without one that cannot be had.
std::optional<Model> open_head_beside(const ModelRequest& request, const Model& model, const Tokenizer& tokenizer,
                                      cpu::Team& team, Reporter& reporter) {
  const bool may_have_one = !model.config.mtp_specs().empty() || model.config.architecture->has_assistants;
  if (!may_have_one || !means_hub(request.model)) return std::nullopt;
  try {
    const std::string name = find_mtp_head_beside(request.model);
    if (!name.empty()) return open_drafter(name, request, model, tokenizer, team, reporter);
  } catch (const Error& error) {
    reporter.note(fmt::format("notice: going on without the MTP head beside the model: {}\n  fix: {}", error.what(),
                              error.fix()));
  }
  return std::nullopt;
}

}  // namespace

std::unique_ptr<DraftedBackend> join_backends(const Model& model, const Devices& devices, const Model& drafter,
                                              const Devices& drafters_devices, cpu::Team& team) {
  if (drafter.config.is_assistant())
    return std::make_unique<AssistedBackend>(model, devices, drafter, drafters_devices, team);
  return std::make_unique<FollowedBackend>(devices.backend(), model.config.vocabulary, drafters_devices.backend(),
                                           drafter);
}

Drafting::Drafting(const DraftRequest& request, const ModelRequest& like, const Model& model,
                   const Tokenizer& tokenizer, cpu::Team& team, Reporter& reporter)
    : model_(model), tokenizer_(tokenizer) {
  if (!request.enabled) why_off_ = "--no-speculation";
  if (model.exact) why_off_ = "--exact decodes one token at a time";
  if (!request.model.empty()) {
    if (!is_on()) throw UsageError(fmt::format("a draft model has no effect: {}", why_off_), "leave out one of them");
    drafter_ = open_drafter(request.model, like, model, tokenizer, team, reporter);
  } else if (is_on()) {
    drafter_ = model.mtp ? open_mtp_head(model) : open_head_beside(like, model, tokenizer, team, reporter);
  }
}

uint64_t Drafting::weight_bytes() const {
  return !drafter_ ? 0 : drafter_->files.empty() ? model_.mtp_bytes : drafter_->resident_bytes();
}

Backend& Drafting::load(Backend& backend, const Devices& devices, const Machine& machine, cpu::Team& team,
                        Reporter& reporter) {
  if (!is_on()) return backend;
  if (drafter_) {
    const Capacity capacity = drafter_capacity(*drafter_, backend.cache().layout().capacity);
    devices_ = Devices::for_drafter(devices);
    devices_->load(*drafter_,
                   {capacity.context, capacity.sequences, capacity.types, capacity.draft_states, capacity.pool_tokens},
                   machine, team, reporter);
    drafted_ = join_backends(model_, devices, *drafter_, *devices_, team);
  }
  Backend& whole = drafted_ ? *drafted_ : backend;
  costs_ = find_draft_costs(
      {machine, tokenizer_, model_, devices, whole, drafter(), devices_ ? &*devices_ : nullptr, drafted_.get()},
      reporter);
  return whole;
}

Speculation Drafting::speculation() const {
  if (!is_on()) return {};
  Speculation speculation = speculate_by_lookup(costs_.passes);
  if (!drafted_) return speculation;
  speculation.drafters.emplace_back(
      [this](const DraftedAnswer& answer) { return std::make_unique<ModelDrafter>(*drafted_, costs_.step, answer); });
  return speculation;
}

std::vector<ReportLine> Drafting::report(const Machine& machine) const {
  if (!is_on()) return {{"drafts", "off: " + why_off_}};
  const std::string source = drafter_ ? fmt::format("from {}, and ", drafter_->name) : "";
  const std::string step = drafter_ ? fmt::format(", and drafting one {:.2f}", costs_.step) : "";
  std::vector<ReportLine> lines = {
      {"drafts",
       fmt::format(
           "{}where the text repeats itself; 4 tokens cost {:.2f} times one{} ({}); --no-speculation turns that off",
           source, costs_.passes[4], step, costs_.origin)}};
  if (!drafter_) return lines;
  for (const ReportLine& line : devices_->report(*drafter_, machine)) {
    if (line.topic == "gpu" || line.topic == "split" || line.topic == "kernels")
      lines.push_back({"drafter", fmt::format("{}: {}", line.topic, line.text)});
  }
  uint64_t bytes = devices_->host_bytes(*drafter_) + (drafter_->files.empty() ? model_.mtp_bytes : 0);
  bytes += drafted_->host_bytes();
  lines.push_back({"drafter", fmt::format("memory: up to {} on the host", format_bytes(bytes))});
  return lines;
}

}  // namespace hotrow

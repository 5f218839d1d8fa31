#pragma once

#include "scheduler/engine/draft_costs.h"
#include "scheduler/store/model_request.h"

namespace hotrow {

struct DraftRequest {
  bool enabled = true;  // --no-speculation turns it off
  std::string model;    // -md; empty for the model's MTP head, if it has one
};

// For a model and its drafter that are both loaded. Everything must outlive the result.
std::unique_ptr<DraftedBackend> join_backends(const Model& model, const Devices& devices, const Model& drafter,
                                              const Devices& drafters_devices, cpu::Team& team);

// An engine's drafters: prompt lookup, and a small model or an MTP head.
class Drafting {
 public:
  // Opens the drafter, as `like` did the model, and checks it. The model and its tokenizer must outlive this.
  Drafting(const DraftRequest& request, const ModelRequest& like, const Model& model, const Tokenizer& tokenizer,
           cpu::Team& team, Reporter& reporter);

  bool is_on() const { return why_off_.empty(); }
  const Model* drafter() const { return drafter_ ? &*drafter_ : nullptr; }
  // What the drafter takes of the host's memory if no GPU has it, whatever the context.
  uint64_t weight_bytes() const;

  // Once the model is loaded. Returns the backend on which answers must run.
  Backend& load(Backend& backend, const Devices& devices, const Machine& machine, cpu::Team& team, Reporter& reporter);

  Speculation speculation() const;
  const DraftCosts& costs() const { return costs_; }
  std::vector<ReportLine> report(const Machine& machine) const;

 private:
  const Model& model_;
  const Tokenizer& tokenizer_;
  std::string why_off_;
  std::optional<Model> drafter_;
  std::optional<Devices> devices_;  // the drafter's
  std::unique_ptr<DraftedBackend> drafted_;
  DraftCosts costs_;
};

}  // namespace hotrow

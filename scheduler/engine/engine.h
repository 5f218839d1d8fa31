#pragma once

#include "runtime/decoder/decoder.h"
#include "scheduler/engine/devices.h"
#include "scheduler/engine/drafting.h"
#include "scheduler/store/model_source.h"

namespace hotrow {

class Trace;

constexpr size_t model_context = SIZE_MAX;  // asks for as many tokens as the model allows

struct EngineRequest {
  ModelRequest model;
  MachineRequest machine;
  DeviceRequest devices{.self_check = wants_self_check()};
  size_t context = 0;          // 0: `default_context`, or the model's limit if that is lower
  size_t default_context = 0;  // 0: as much as fits
  size_t sequences = 1;
  CacheTypes cache_types;
  std::optional<DraftRequest> drafts;  // unset for a command that generates no text
  Path profile;                        // whose counts decide the placement; empty for the model's own
  Trace* trace = nullptr;              // it must outlive the engine
};

// The context that the request comes to, or 0 for as much as fits. One over the model's limit is an Error.
size_t context_for(const EngineRequest& request, const ModelConfig& config);

// Downloads and packs the model as needed, for a machine with these devices, without loading it onto them.
Model prepare_model(const EngineRequest& request, const Machine& machine, const Devices& devices, cpu::Team& team,
                    Reporter& reporter);

// A model loaded and ready to decode: every device, kernel and buffer is settled here. `reporter` must outlive it.
class Engine {
 public:
  Engine(const EngineRequest& request, Reporter& reporter);
  Engine(const Engine&) = delete;

  const Machine& machine() const { return machine_; }
  const Devices& devices() const { return devices_; }
  const Model& model() const { return model_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }
  cpu::Team& team() const { return team_; }
  Backend& backend() { return *backend_; }
  Decoder& decoder() { return *decoder_; }
  Speculation speculation() const { return drafting_ ? drafting_->speculation() : Speculation(); }
  const Drafting* drafting() const { return drafting_ ? &*drafting_ : nullptr; }
  // No drafter follows it.
  Backend& plain_backend() { return *plain_backend_; }
  Speculation lookup_speculation() const {
    return drafting_ && drafting_->is_on() ? speculate_by_lookup(drafting_->costs().passes) : Speculation();
  }
  Traffic traffic() const { return decoder_->traffic(); }

  // What runs where, and why.
  std::vector<ReportLine> report() const;

 private:
  void trace_into(Trace& trace);

  Machine machine_;
  mutable cpu::Team team_;
  Model model_;
  Devices devices_;  // after the model, which its threads read until they are stopped
  std::optional<Tokenizer> tokenizer_;
  std::string profile_;  // what was applied of it
  std::optional<Drafting> drafting_;
  Backend* plain_backend_ = nullptr;
  Backend* backend_ = nullptr;
  std::unique_ptr<Backend> traced_;
  std::optional<Decoder> decoder_;
};

}  // namespace hotrow

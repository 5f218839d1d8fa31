#pragma once

#include <functional>
#include <memory>

#include "runtime/decoder/decoder.h"
#include "scheduler/machine.h"
#include "scheduler/model_source.h"

namespace hotrow {

struct EngineRequest {
  ModelRequest model;
  MachineRequest machine;
  size_t context = 0;  // 0: `default_context`, or the model's limit if that is lower
  size_t default_context = 4096;
};

struct ReportLine {
  std::string topic;
  std::string text;
};

// A model loaded and ready to decode: every device, kernel and buffer is settled here.
class Engine {
 public:
  Engine(const EngineRequest& request, Reporter& reporter);
  Engine(const Engine&) = delete;

  const Machine& machine() const { return machine_; }
  const Model& model() const { return model_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  cpu::Team& team() const { return *team_; }
  Decoder& decoder() { return decoder_; }
  Traffic traffic() const { return backend_->traffic(); }

  // What runs where, and why.
  std::vector<ReportLine> report() const;

 private:
  Machine machine_;
  std::unique_ptr<cpu::Team> team_;
  Model model_;
  Tokenizer tokenizer_;
  std::unique_ptr<Backend> backend_;
  Decoder decoder_;
};

}  // namespace hotrow

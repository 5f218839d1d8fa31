#pragma once

#include "runtime/decoder/backend.h"

namespace hotrow {

// A model's backend, with a second model that drafts for it.
class DraftedBackend : public Backend {
 public:
  KvCache& cache() const final { return model_.cache(); }
  size_t max_batch() const final { return model_.max_batch(); }
  bool streams_weights() const final { return model_.streams_weights(); }
  Traffic traffic() const final { return model_.traffic(); }

  // The drafter's logits after `text`, which is as in Drafter::propose(). The model has all of the answer
  // but its last token. Empty if the drafter cannot give them now; otherwise valid until the next call.
  virtual std::span<const float> draft_logits(size_t sequence, std::span<const Token> text, size_t drafted) = 0;
  // The tokens of a text of this size that the drafter has yet to take.
  virtual size_t backlog(size_t /*sequence*/, size_t /*text_size*/) const { return 0; }
  // What it keeps on the host beside the two backends, at most.
  virtual uint64_t host_bytes() const = 0;

 protected:
  explicit DraftedBackend(Backend& model) : model_(model) {}
  Backend& model() const { return model_; }

 private:
  Backend& model_;
};

}  // namespace hotrow

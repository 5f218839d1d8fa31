#pragma once

#include <map>
#include <mutex>

#include "scheduler/engine/devices.h"
#include "scheduler/serving/job.h"

namespace hotrow::serving {

// What each owner's latest decoded tokens have read, for as long as that owner keeps asking. A batch with tokens of
// several owners counts for none. Safe to share between threads.
class Activity final : private ProductObserver {
 public:
  static constexpr size_t bands = 64;  // that the rows of a dense FFN are shown in

  // Cells are a layer's experts, or bands of the rows of its last product, from hot to cold.
  struct LayerView {
    bool has_experts = false;
    std::vector<float> heat;    // [cells] the share of tokens that read it; empty until the CPU has seen one choose
    std::vector<float> on_gpu;  // [cells] the share of it
  };
  struct View {
    uint64_t tokens = 0;
    double cpu_bytes = 0, gpu_bytes = 0;  // for each of the latest
    std::vector<LayerView> layers;
  };

  // Both must outlive it. Experts move as all owners use them, so with several it shows where they were at first.
  Activity(const Model& model, const Devices& devices, bool has_one_owner);

  View view(Owner owner);
  // For the model's thread. `owners` are those of the batch's tokens, and `decode` runs it.
  void watch(std::span<const Owner> owners, FunctionRef<void()> decode);

 private:
  struct Counts {
    size_t tokens = 0;
    std::vector<float> cells;
  };
  struct Watcher {
    View view;
    double asked = 0;
  };

  bool is_watching(Owner owner);
  void locate(View& view) const;
  void observe(const ProductSpec& product, size_t expert, std::span<const MatrixUse> uses) override;
  void observe_choices(size_t layer, std::span<const ExpertChoice> choices) override;
  void observe_neurons(size_t layer, std::span<const float> input, std::span<const float> scores) override;

  const Model& model_;
  const Devices& devices_;
  bool has_one_owner_;
  View unwatched_;
  std::vector<Counts> batch_;  // [layers]
  std::mutex mutex_;
  std::map<Owner, Watcher> watchers_;
};

}  // namespace hotrow::serving

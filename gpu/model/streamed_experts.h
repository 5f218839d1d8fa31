#pragma once

#include "gpu/model/weights.h"
#include "gpu/prefill/tiled_products.h"

namespace hotrow::gpu {

// A layer's experts in a streamed batch. Of those that the card lacks, the busy ones are sent to it, many in a tile,
// and the CPU takes the others.
class StreamedExperts {
 public:
  // All must outlive it.
  StreamedExperts(Context& context, Stream& stream, const Model& model, const Placement& placement,
                  const Weights& weights, TiledProducts& tiles);

  // In a batch that keeps nearly every expert busy, this starts the first tiles while the layer's mixer still runs.
  void send_ahead(size_t layer, size_t tokens);
  // `counts` has the uses of each expert. The stream must be idle. Returns whether the CPU takes any.
  bool share_out(size_t layer, size_t tokens, std::span<const uint32_t> counts);
  bool is_on_cpu(size_t expert) const { return where_[expert] == Where::cpu; }

  // Queues the copy of the product's views, in which the experts that are sent count as the card's.
  void send_views(const ProductSpec& product);
  template <class View>
  const View* views(const ProductSpec& product) const {
    return reinterpret_cast<const View*>(static_cast<AnyView*>(tiles_.expert_views()) + first_view(product));
  }
  // Sends the rows of that product, and calls `launch` for each run of experts that are on the card together.
  void send_rows(FunctionRef<void(uint32_t first, uint32_t count)> launch);

 private:
  enum class Where : uint8_t { card, sent, cpu, unused };
  // The runs follow each other, from the first expert and the first piece.
  struct Run {
    uint32_t end_expert;
    size_t end_piece;
  };

  static size_t first_view(const ProductSpec& product) { return product.to == Port::neurons ? 0 : product.matrices; }
  bool are_tiled(size_t layer) const;
  void clear_runs();
  void send_run(size_t index);
  const uint8_t* add_to_run(const Matrix& matrix, uint32_t expert);

  Stream& stream_;
  const Model& model_;
  const Placement& placement_;
  const Weights& weights_;
  TiledProducts& tiles_;
  PinnedBuffer pinned_views_;
  std::vector<Where> where_;    // [experts]
  std::vector<uint32_t> rare_;  // those that the CPU would be faster for
  std::vector<Streamer::Piece> pieces_;
  std::vector<Run> runs_;  // but for the last
  size_t run_bytes_ = 0;   // of the last
  size_t runs_ahead_ = 0;  // that send_ahead() has started
};

}  // namespace hotrow::gpu

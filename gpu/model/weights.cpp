#include "gpu/model/weights.h"

#include <algorithm>

#include "predictor/selection.h"
#include "runtime/weights/codes.h"
#include "runtime/weights/row_codec.h"

namespace hotrow::gpu {
namespace {

// Arrays that lie one after another in a section go to the card in one piece.
template <class First, class Last>
Bytes spanning(std::span<const First> first, std::span<const Last> last) {
  return {std::as_bytes(first).data(), std::as_bytes(last).data() + last.size_bytes()};
}
Bytes constants_of(const PackedMatrix& matrix) { return spanning(matrix.row_input, matrix.exact); }
Bytes all_of(const PackedVocabulary& head) { return spanning(head.mean_row, head.codes); }

// Where an array of `whole` is in its copy.
template <class To, class From>
const To* within(const std::byte* copy, Bytes whole, std::span<const From> array) {
  return reinterpret_cast<const To*>(reinterpret_cast<uintptr_t>(copy) + (std::as_bytes(array).data() - whole.data()));
}

Bytes plane_rows(const PackedMatrix& matrix, codes::Plane plane, size_t rows) {
  return std::as_bytes(matrix.codes.subspan(plane * matrix.rows() * matrix.row_bytes(), rows * matrix.row_bytes()));
}

std::span<const float> mixer_of(const Rotation& rotation) {
  return {rotation.mixer, rotation.blocks * rotation.blocks};
}

uint64_t padded(uint64_t bytes) { return round_up(bytes, Arena::alignment); }

uint64_t slot_part_bytes(const ModelConfig& config, Role role) {
  return padded(config.inputs(role) * padded_length(config.outputs(role)) / 2);
}

}  // namespace

// Lays the weights out twice: first only to measure them, then to copy them.
class Weights::Loader {
 public:
  Loader() = default;
  Loader(void* base, Uploader& uploader, const Model& model) : arena(base), uploader_(&uploader), model_(&model) {}

  template <class T>
  const T* copy(std::span<const T> source) {
    const T* target = nullptr;
    arena.take(target, source.size());
    if (uploader_ != nullptr) uploader_->copy(target, std::as_bytes(source));
    return target;
  }

  // For what the CPU never reads again.
  const std::byte* move(Bytes source) {
    const std::byte* target = copy(source);
    if (model_ != nullptr) model_->surrender_pages(source);
    return target;
  }

  Arena arena;

 private:
  Uploader* uploader_ = nullptr;
  const Model* model_ = nullptr;
};

uint64_t Weights::base_bytes(const Model& model) {
  uint64_t bytes = padded(model.final_norm.size() * sizeof(float)) + Arena::alignment;
  for (const Role role : roles) bytes += padded(mixer_of(model.layers.front().packed(role, 0).rotation).size_bytes());
  return bytes;
}

uint64_t Weights::layer_bytes(const Model& model, size_t index) {
  const Layer& layer = model.layers[index];
  uint64_t bytes = 2 * padded(model.config.width * sizeof(float)) + padded(bytes_in(layer.router));
  for (const Role role : roles) {
    for (size_t expert = 0; expert < model.config.matrices(role); ++expert) {
      bytes += padded(constants_of(layer.packed(role, expert)).size()) + sizeof(MatrixView) + 2 * Arena::alignment;
    }
  }
  return bytes;
}

uint64_t Weights::slot_bytes(const ModelConfig& config) {
  return slot_part_bytes(config, Role::gate_up) + slot_part_bytes(config, Role::down);
}

uint64_t Weights::cache_bytes(const ModelConfig& config, size_t context) {
  return 2 * padded(config.kv_heads * context * cache_stride(config) * sizeof(uint16_t));
}

uint64_t Weights::head_bytes(const Model& model) {
  const auto& head = std::get<PackedVocabulary>(model.head);
  return padded(all_of(head).size()) + padded(mixer_of(head.rotation).size_bytes());
}

Weights::Weights(Context& context, const Model& model, const Placement& placement)
    : model_(model), placement_(placement), layers_(model.layers.size()), uploader_(context) {
  Loader measure;
  lay_out(measure);
  memory_ = DeviceBuffer(context, measure.arena.used(), "the weights and the KV cache");
  pinned_views_ = PinnedBuffer(context, views_.size() * sizeof(MatrixView), "the table of matrices");
  Loader loader(memory_.device(), uploader_, model);
  lay_out(loader);
  for (size_t layer = placement.first_gpu_layer; layer < layers_.size(); ++layer) {
    const std::vector<uint32_t>& slots = placement.layers[layer].slots;
    for (size_t slot = 0; slot < slots.size(); ++slot) copy_expert(layer, slot, slots[slot]);
  }
  finish_copies();
}

void Weights::lay_out(Loader& loader) {
  views_.clear();
  final_norm_ = loader.copy(std::span(model_.final_norm));
  for (const Role role : roles) mixers_[role] = loader.copy(mixer_of(model_.layers.front().packed(role, 0).rotation));
  for (size_t layer = placement_.first_gpu_layer; layer < layers_.size(); ++layer) lay_out_layer(loader, layer);
  if (placement_.head_on_gpu) lay_out_head(loader);
  loader.arena.take(device_views_, views_.size());
}

void Weights::lay_out_layer(Loader& loader, size_t index) {
  const ModelConfig& config = model_.config;
  const Layer& layer = model_.layers[index];
  const LayerPlacement& placed = placement_.layers[index];
  LayerMemory& memory = layers_[index];
  memory.attention_norm = loader.copy(std::span(layer.attention_norm));
  memory.ffn_norm = loader.copy(std::span(layer.ffn_norm));
  memory.router = loader.copy(Bytes(layer.router.data, bytes_in(layer.router)));
  for (const Role role : roles) {
    memory.first_view[role] = views_.size();
    for (size_t expert = 0; expert < config.matrices(role); ++expert) {
      views_.push_back(
          lay_out_matrix(loader, layer.packed(role, expert), placed.rows[role][expert], config.routes(role)));
    }
  }
  loader.arena.take(memory.slots, placed.slots.size() * slot_bytes(config));
  if (!placed.attention_on_gpu) return;
  for (uint16_t** cache : {&memory.keys, &memory.values}) {
    loader.arena.take(*cache, config.kv_heads * placement_.context * cache_stride(config));
  }
}

MatrixView Weights::lay_out_matrix(Loader& loader, const PackedMatrix& matrix, RowSplit split, bool in_slot) const {
  const Bytes constants = constants_of(matrix);
  const std::byte* copy = loader.copy(constants);
  const std::byte* coarse = in_slot ? nullptr : loader.move(plane_rows(matrix, codes::coarse, split.coarse));
  const std::byte* fine = loader.move(plane_rows(matrix, codes::fine, split.fine));
  const Thresholds thresholds = thresholds_for(matrix.header, model_.packing->threshold);
  return {.row_input = within<uint16_t>(copy, constants, matrix.row_input),
          .row_mean = within<uint16_t>(copy, constants, matrix.row_mean),
          .row_scale = within<uint16_t>(copy, constants, matrix.row_scale),
          .output_scale = within<uint16_t>(copy, constants, matrix.output_scale),
          .output_offset = within<float>(copy, constants, matrix.output_offset),
          .exact_input = within<uint16_t>(copy, constants, matrix.exact_input),
          .exact = within<uint16_t>(copy, constants, matrix.exact),
          .planes = {reinterpret_cast<const uint8_t*>(coarse), reinterpret_cast<const uint8_t*>(fine)},
          .thresholds = {thresholds.coarse, thresholds.fine},
          .exact_rows = matrix.header.exact_rows,
          .fixed_bytes = static_cast<uint32_t>(matrix.fixed_bytes())};
}

void Weights::lay_out_head(Loader& loader) {
  const auto& head = std::get<PackedVocabulary>(model_.head);
  const Bytes whole = all_of(head);
  const std::byte* copy = loader.move(whole);  // of a tied head, the CPU still reads each token's own row
  head_ = {.mean_row = within<float>(copy, whole, head.mean_row),
           .input_mean = within<float>(copy, whole, head.input_mean),
           .column_scale = within<float>(copy, whole, head.column_scale),
           .row_scale = within<uint16_t>(copy, whole, head.row_scale),
           .row_offset = within<float>(copy, whole, head.row_offset),
           .codes = within<uint8_t>(copy, whole, head.codes),
           .tokens = head.header.tokens,
           .length = static_cast<uint32_t>(head.length()),
           .mixer = loader.copy(mixer_of(head.rotation)),
           .blocks = static_cast<uint32_t>(head.rotation.blocks),
           .logit_scale = model_.config.logit_scale};
}

uint8_t* Weights::slot_rows(size_t layer, size_t slot, Role role) const {
  const ModelConfig& config = model_.config;
  return layers_[layer].slots + slot * slot_bytes(config) +
         (role == Role::down ? slot_part_bytes(config, Role::gate_up) : 0);
}

void Weights::copy_expert(size_t layer, size_t slot, size_t expert) {
  for (const Role role : {Role::gate_up, Role::down}) {
    const PackedMatrix& matrix = model_.layers[layer].packed(role, expert);
    const Bytes rows = plane_rows(matrix, codes::coarse, matrix.rows());
    uploader_.copy(slot_rows(layer, slot, role), rows);
    model_.surrender_pages(rows);
  }
}

void Weights::update_views(Stream& stream) {
  for (size_t layer = placement_.first_gpu_layer; layer < layers_.size(); ++layer) {
    const LayerPlacement& placed = placement_.layers[layer];
    for (const Role role : roles) {
      MatrixView* views = &views_[layers_[layer].first_view[role]];
      for (size_t expert = 0; expert < placed.rows[role].size(); ++expert) {
        const RowSplit split = placed.rows[role][expert];
        views[expert].rows[codes::coarse] = split.coarse;
        views[expert].rows[codes::fine] = split.fine;
        views[expert].host_has_rows =
            static_cast<uint32_t>(split.leaves_rows_of(model_.layers[layer].packed(role, expert)));
      }
      for (size_t slot = 0; model_.config.routes(role) && slot < placed.slots.size(); ++slot) {
        views[placed.slots[slot]].planes[codes::coarse] = slot_rows(layer, slot, role);
      }
    }
  }
  std::copy(views_.begin(), views_.end(), pinned_views_.host<MatrixView>());
  stream.copy_to_device(device_views_, pinned_views_.host(), pinned_views_.size());
}

}  // namespace hotrow::gpu

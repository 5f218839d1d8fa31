#include "scheduler/store/profile.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/plain_text.h"
#include "scheduler/store/pack_cache.h"

namespace hotrow {
namespace {

constexpr uint64_t profile_version = 1;
constexpr auto make_again = "make a profile of this model with `hotrow profile -m MODEL -f TEXT -o FILE`";

struct UseTotals {
  uint64_t uses;
  double energy_read;
};

std::string section_of(size_t layer, std::string_view part) { return fmt::format("{}/{}", layer, part); }
std::string section_of(const ProductSpec& product, size_t expert, std::string_view plane) {
  return fmt::format("{}/{}/{}/{}", product.layer, product.name, expert, plane);
}

void add_counts(std::vector<uint32_t>& to, const std::vector<uint32_t>& from) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += from[i];
}

// A container's errors advise packing again, which is no help here.
template <class Read>
auto or_make_again(Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Error(error.what(), make_again);
  }
}

// Refuses a file that is not a sound profile of this model's source.
class ProfileFile {
 public:
  ProfileFile(const Path& path, const Model& model, ModelIdentity identity)
      : container_(open(path)), model_(model), identity_(identity) {
    const uint64_t version = or_make_again([&] { return value<uint64_t>("profile"); });
    if (version != profile_version) {
      throw Error(fmt::format("{} is a profile of version {}, and this hotrow reads version {}", path.string(), version,
                              profile_version),
                  make_again);
    }
    const std::string name = or_make_again([&] {
      container_.verify(1, true);
      made_for_ = value<ModelIdentity>("identity");
      return printable(text_of(container_.section("model")));
    });
    if (made_for_.source == identity.source) return;
    throw Error(fmt::format("{} is a profile of {} ({:016x}), not of {} ({:016x})", path.string(), name,
                            made_for_.source, model.name, identity.source),
                make_again);
  }

  bool is_of_this_pack() const { return made_for_.variant == identity_.variant; }
  [[noreturn]] void refuse_pack() const {
    throw Error(fmt::format("{} is a profile of {} packed or run another way, which reads other rows",
                            container_.file()->path().string(), model_.name),
                "use the --bits, --max-kl or --exact that it was made with, or make it again");
  }

  // Of another pack, only the uses of experts.
  Profile read() const {
    return or_make_again([&] {
      Profile profile(model_, identity_);
      const Profile::Totals& totals = profile.totals = value<Profile::Totals>("totals");
      container_.require(totals.tokens > 0 && totals.tokens <= max_profile_tokens && totals.head_tokens > 0, "totals");
      for (size_t layer = 0; layer < profile.reads.size(); ++layer) read_layer(layer, profile);
      return profile;
    });
  }

 private:
  static Container open(const Path& path) {
    if (text_of(MappedFile(path).bytes()).starts_with("HOTROW")) {
      Container container = or_make_again([&] { return Container(path); });
      if (container.sections().contains("profile")) return container;
    }
    throw Error(fmt::format("{} is not a hotrow profile", path.string()), make_again);
  }

  template <class T>
  T value(std::string_view name) const {
    return container_.array<T>(name, 1).front();
  }

  void read_counts(const std::string& name, uint64_t most, std::vector<uint32_t>& counts) const {
    if (counts.empty() || !is_of_this_pack()) return;
    const std::span<const uint32_t> saved = container_.array<uint32_t>(name, counts.size());
    container_.require(*std::max_element(saved.begin(), saved.end()) <= most, name);
    counts.assign(saved.begin(), saved.end());
  }

  void read_layer(size_t layer, Profile& profile) const {
    for (const ProductSpec& product : model_.config.specs[layer].products) {
      std::vector<MatrixReads>& experts = profile.reads[layer][product];
      if (experts.empty() || !(is_of_this_pack() || product.routed)) continue;
      const std::string name = section_of(layer, product.name);
      const std::span<const UseTotals> totals = container_.array<UseTotals>(name, experts.size());
      for (size_t expert = 0; expert < experts.size(); ++expert) {
        container_.require(totals[expert].uses <= profile.totals.tokens, name);
        MatrixReads& reads = experts[expert];
        reads.uses = static_cast<uint32_t>(totals[expert].uses);
        reads.energy_read = totals[expert].energy_read;
        read_counts(section_of(product, expert, "coarse"), reads.uses, reads.coarse);
        read_counts(section_of(product, expert, "fine"), reads.uses, reads.fine);
      }
    }
    if (!model_.layers[layer].neurons || !is_of_this_pack()) return;
    profile.neurons[layer].totals = value<NeuronReads::Totals>(section_of(layer, "neurons"));
    read_counts(section_of(layer, "picks"), profile.totals.tokens, profile.neurons[layer].picks);
  }

  Container container_;
  const Model& model_;
  ModelIdentity identity_;
  ModelIdentity made_for_;
};

float share_of_tokens(uint32_t count, const Profile& profile) {
  return static_cast<float>(count) / static_cast<float>(profile.totals.tokens);
}

void apply_experts(const Profile& profile, Model& model) {
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    for (const ProductSpec& product : model.config.specs[layer].routed_products()) {
      std::vector<Matrix>& experts = model.matrices(product);
      for (size_t expert = 0; expert < experts.size(); ++expert) {
        auto* packed = std::get_if<PackedMatrix>(&experts[expert]);
        (packed != nullptr ? packed->header.use_frequency : std::get<SourceMatrix>(experts[expert]).use_frequency) =
            share_of_tokens(profile.reads[layer][product][expert].uses, profile);
      }
    }
  }
}

}  // namespace

ModelIdentity identify(cpu::Team& team, const Model& model, Reporter& reporter) {
  ModelIdentity identity{model.packing ? model.packing->source_fingerprint : source_fingerprint(team, model, reporter)};
  const auto mix = [&](auto values) { identity.variant = hash_bytes(std::as_bytes(values), identity.variant); };
  mix(std::span(&model.config.neuron.activation, 1));
  mix(std::span(&model.exact, 1));
  if (model.packing) mix(std::span(&model.packing->lambda, 1));
  for (const Layer& layer : model.layers) {
    if (layer.neurons) mix(std::span(&layer.neurons->threshold, 1));
    for (const std::vector<Matrix>& matrices : layer.matrices) {
      for (const Matrix& matrix : matrices) {
        const auto* packed = std::get_if<PackedMatrix>(&matrix);
        if (packed == nullptr) continue;
        mix(packed->row_input);
        mix(std::span(&packed->header.fine_rows, 1));
        for (const uint32_t& narrow :
             {packed->header.three_bit_rows, packed->header.two_bit_rows, packed->header.two_bit_fine_rows}) {
          if (narrow > 0) mix(std::span(&narrow, 1));  // so a pack without them has the identity that profiles know
        }
      }
    }
  }
  return identity;
}

Profile::Profile(const Model& model, ModelIdentity of)
    : identity(of), reads(ReadCounter(model).reads()), neurons(model.layers.size()) {
  for (size_t layer = 0; layer < neurons.size(); ++layer) {
    if (model.layers[layer].neurons) neurons[layer].picks.resize(model.config.specs[layer].all_neurons());
  }
}

void Profile::merge(const Profile& other) {
  if (totals.tokens + other.totals.tokens > max_profile_tokens) {
    throw Error(fmt::format("a profile holds at most {} tokens", max_profile_tokens), "merge fewer profiles");
  }
  totals.tokens += other.totals.tokens;
  totals.cache_bytes += other.totals.cache_bytes;
  totals.head_bytes += other.totals.head_bytes;
  totals.head_tokens += other.totals.head_tokens;
  for (size_t layer = 0; layer < reads.size(); ++layer) {
    for (size_t product = 0; product < reads[layer].size(); ++product) {
      for (size_t expert = 0; expert < reads[layer].at(product).size(); ++expert) {
        MatrixReads& to = reads[layer].at(product)[expert];
        const MatrixReads& from = other.reads[layer].at(product)[expert];
        to.uses += from.uses;
        to.energy_read += from.energy_read;
        add_counts(to.coarse, from.coarse);
        add_counts(to.fine, from.fine);
      }
    }
    NeuronReads::Totals& to = neurons[layer].totals;
    const NeuronReads::Totals& from = other.neurons[layer].totals;
    to = {to.bytes + from.bytes, to.picked + from.picked, to.fired + from.fired,
          to.picked_and_fired + from.picked_and_fired};
    add_counts(neurons[layer].picks, other.neurons[layer].picks);
  }
}

void write_profile(ContainerWriter& writer, const Profile& profile, const Model& model) {
  const auto add_array = [&](const std::string& name, const auto& values) {
    if (!values.empty()) writer.add(name, std::as_bytes(std::span(values)));
  };
  writer.add_value("profile", profile_version);
  writer.add_value("identity", profile.identity);
  writer.add("model", bytes_of(model.name));
  writer.add_value("totals", profile.totals);
  for (size_t layer = 0; layer < profile.reads.size(); ++layer) {
    for (const ProductSpec& product : model.config.specs[layer].products) {
      std::vector<UseTotals> totals;
      for (const MatrixReads& reads : profile.reads[layer][product]) {
        add_array(section_of(product, totals.size(), "coarse"), reads.coarse);
        add_array(section_of(product, totals.size(), "fine"), reads.fine);
        totals.push_back({reads.uses, reads.energy_read});
      }
      add_array(section_of(layer, product.name), totals);
    }
    if (!model.layers[layer].neurons) continue;
    writer.add_value(section_of(layer, "neurons"), profile.neurons[layer].totals);
    add_array(section_of(layer, "picks"), profile.neurons[layer].picks);
  }
  writer.finish();
}

Profile read_profile(const Path& path, const Model& model, ModelIdentity identity) {
  const ProfileFile file(path, model, identity);
  if (!file.is_of_this_pack()) file.refuse_pack();
  return file.read();
}

void apply_profile(const Profile& profile, Model& model) {
  apply_experts(profile, model);
  for (size_t index = 0; index < model.layers.size(); ++index) {
    Layer& layer = model.layers[index];
    for (const ProductSpec& product : model.config.specs[index].products) {
      for (size_t expert = 0; expert < layer.matrices[product].size(); ++expert) {
        auto* packed = std::get_if<PackedMatrix>(&layer.matrices[product][expert]);
        const MatrixReads& reads = profile.reads[index][product][expert];
        if (packed == nullptr || reads.uses == 0) continue;  // the pack knows more of an expert that was never used
        packed->coarse_frequency = model.own(std::vector<uint8_t>(packed->rows()));
        packed->fine_frequency = model.own(std::vector<uint8_t>(packed->rows()));
        reads.record_rows(*packed);
      }
    }
    if (!layer.neurons) continue;
    layer.neurons->frequency.clear();
    for (const uint32_t picks : profile.neurons[index].picks) {
      layer.neurons->frequency.push_back(share_of_tokens(picks, profile));
    }
  }
}

std::string apply_profile_file(const Path& path, Model& model, ModelIdentity identity) {
  const ProfileFile file(path, model, identity);
  if (!file.is_of_this_pack() && !model.config.has_router()) file.refuse_pack();
  const Profile profile = file.read();
  if (file.is_of_this_pack()) {
    apply_profile(profile, model);
  } else {
    apply_experts(profile, model);
  }
  return fmt::format("{} ({} tokens){}", path.string(), profile.totals.tokens,
                     file.is_of_this_pack() ? "" : ", for the experts only: it was made with another pack");
}

}  // namespace hotrow

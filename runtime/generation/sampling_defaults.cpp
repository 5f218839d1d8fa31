#include "runtime/generation/sampling_defaults.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <cmath>

#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"
#include "runtime/formats/gguf_header.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

constexpr double whole_context = -1;  // as a value of repeat-last-n

// A key of generation_config.json, or of general.sampling.* in a GGUF file. llama.cpp's converter reads GGUF's names in
// generation_config.json too.
struct SamplingKey {
  const char* name;
  const char* flag;
};
constexpr SamplingKey sampling_keys[] = {{"temp", "temp"},
                                         {"temperature", "temp"},
                                         {"top_k", "top-k"},
                                         {"top_p", "top-p"},
                                         {"min_p", "min-p"},
                                         {"penalty_repeat", "repeat-penalty"},
                                         {"repetition_penalty", "repeat-penalty"},
                                         {"penalty_last_n", "repeat-last-n"},
                                         {"penalty_present", "presence-penalty"},
                                         {"presence_penalty", "presence-penalty"},
                                         {"penalty_freq", "frequency-penalty"},
                                         {"frequency_penalty", "frequency-penalty"},
                                         {"typ_p", "typical-p"},
                                         {"typical_p", "typical-p"},
                                         {"xtc_probability", "xtc-probability"},
                                         {"xtc_threshold", "xtc-threshold"},
                                         {"dry_multiplier", "dry-multiplier"},
                                         {"dry_base", "dry-base"},
                                         {"dry_allowed_length", "dry-allowed-length"},
                                         {"dry_penalty_last_n", "dry-penalty-last-n"}};

// Ways to choose tokens that hotrow lacks. Each is off at this number, and when it is null or an empty list.
struct MissingSampler {
  const char* name;
  double off = NAN;
};
constexpr MissingSampler missing_samplers[] = {{"bad_words_ids"},
                                               {"begin_suppress_tokens"},
                                               {"dola_layers"},
                                               {"encoder_no_repeat_ngram_size", 0},
                                               {"encoder_repetition_penalty", 1},
                                               {"epsilon_cutoff", 0},
                                               {"eta_cutoff", 0},
                                               {"exponential_decay_length_penalty"},
                                               {"force_words_ids"},
                                               {"forced_bos_token_id"},
                                               {"forced_eos_token_id"},
                                               {"guidance_scale", 1},
                                               {"min_length", 0},
                                               {"min_new_tokens", 0},
                                               {"mirostat", 0},
                                               {"no_repeat_ngram_size", 0},
                                               {"num_beams", 1},
                                               {"penalty_alpha", 0},
                                               {"sequence_bias"},
                                               {"top_h"},
                                               {"watermarking_config"}};

// The general.sampling.* keys, as generation_config.json would hold them.
Json gguf_sampling_keys(const GgufHeader& header) {
  Json keys = Json::object();
  const auto add = [&](const std::string& name) {
    const std::string key = "general.sampling." + name;
    if (!header.has(key)) return;
    try {
      keys[name] = name == "sequence" ? Json(*header.text(key)) : Json(*header.number(key));
    } catch (const Error&) {
      keys[name] = "of the wrong type";
    }
  };
  for (const SamplingKey& key : sampling_keys) add(key.name);
  for (const MissingSampler& sampler : missing_samplers) add(sampler.name);
  add("sequence");
  return keys;
}

Json written_sampling_keys(const Model& model) {
  if (const auto header = model.documents.find(gguf_document); header != model.documents.end()) {
    return gguf_sampling_keys({bytes_of(header->second), model.path});
  }
  const auto config = model.documents.find("generation_config.json");
  if (config == model.documents.end()) return Json::object();
  return parse_json(config->second, (model.path / config->first).native(), "download the model again");
}

// Whether llama.cpp's list of samplers has all of ours, in our order.
bool is_our_sequence(const Json& sequence) {
  if (!sequence.is_string()) return false;
  const std::vector<std::string> ours = {"penalties", "top_k", "top_p", "min_p", "temperature"};
  std::vector<std::string> names;
  boost::split(names, sequence.get_ref<const std::string&>(), boost::is_any_of(";"));
  std::erase_if(names, [&](const std::string& name) { return std::count(ours.begin(), ours.end(), name) == 0; });
  return names == ours;
}

// What a model's files ask of sampling.
class ModelSampling {
 public:
  explicit ModelSampling(const Model& model) : keys_(written_sampling_keys(model)) {
    for (const SamplingKey& key : sampling_keys) read_value(key);
    // transformers' penalty has no window.
    if (find("repetition_penalty") != nullptr && values.contains("repeat-penalty") && values["repeat-penalty"] != 1) {
      values.emplace("repeat-last-n", whole_context);
    }
    if (const Json* samples = find("do_sample")) {
      if (*samples == false) values["temp"] = 0;
      if (!samples->is_boolean()) leave_out("do_sample");
    }
    read_suppressed(model.config.vocabulary);
    for (const MissingSampler& sampler : missing_samplers) {
      const Json* value = find(sampler.name);
      if (value != nullptr && !value->empty() && *value != sampler.off) leave_out(sampler.name);
    }
    if (const Json* sequence = find("sequence"); sequence != nullptr && !is_our_sequence(*sequence)) {
      leave_out("sequence");
    }
  }

  SamplingValues values;
  std::vector<TokenBias> suppressed;
  std::vector<std::string> left_out;  // each a key and its value

 private:
  const Json* find(const char* name) const {
    const auto found = keys_.find(name);
    return found == keys_.end() || found->is_null() ? nullptr : &*found;
  }

  void leave_out(const char* name) {
    const Json& value = keys_[name];
    const std::string text = value.is_number() ? fmt::format("{:g}", value.get<double>()) : dump_json(value);
    left_out.push_back(fmt::format("{} {}", name, printable(text)));
  }

  void read_value(const SamplingKey& key) {
    const Json* written = find(key.name);
    if (written == nullptr) return;
    const std::string_view flag = key.flag;
    const SamplingParameter& parameter =
        *std::find_if(std::begin(sampling_parameters), std::end(sampling_parameters),
                      [&](const SamplingParameter& each) { return each.flag == flag; });
    double value = written->is_number() ? written->get<double>() : NAN;
    if (value < 0 && (flag == "top-k" || flag == "temp")) value = 0;  // as llama.cpp reads them
    const bool in_range = value >= parameter.low && value <= parameter.high;
    if (!in_range || (parameter.is_whole() && value != std::floor(value))) return leave_out(key.name);
    values[flag] = value;
  }

  void read_suppressed(size_t vocabulary) {
    const Json* ids = find("suppress_tokens");
    if (ids == nullptr) return;
    const auto is_id = [](const Json& id) { return id.is_number_unsigned(); };
    if (!ids->is_array() || !std::all_of(ids->begin(), ids->end(), is_id)) return leave_out("suppress_tokens");
    for (const Json& id : *ids) {
      if (id.get<uint64_t>() < vocabulary) suppressed.push_back({id.get<Token>(), -INFINITY});
    }
  }

  Json keys_;
};

// Sets the parameter if `value` is not null. Returns it as the report shows it.
std::string set_parameter(SamplerOptions& options, const SamplingParameter& parameter, const double* value,
                          size_t context) {
  const auto set = [&]<class T>(T SamplerOptions::*member) {
    const bool is_all = value != nullptr && parameter.is_whole() && *value == whole_context;
    if (value != nullptr) options.*member = static_cast<T>(is_all ? static_cast<double>(context) : *value);
    return fmt::format("{} {}", parameter.flag, options.*member);
  };
  return std::visit(set, parameter.member);
}

}  // namespace

SamplingDefaults sampling_defaults(const Model& model, size_t context, const SamplingValues& flags) {
  const ModelSampling written(model);
  SamplingDefaults defaults;
  defaults.options.biases = written.suppressed;
  defaults.has_repeat_penalty = flags.contains("repeat-penalty") || written.values.contains("repeat-penalty");
  std::vector<std::string> from_flags, from_model, built_in;
  for (const SamplingParameter& parameter : sampling_parameters) {
    const std::string_view flag = parameter.flag;
    if (flags.contains(flag)) {
      from_flags.push_back(set_parameter(defaults.options, parameter, &flags.at(flag), context));
    } else if (written.values.contains(flag)) {
      from_model.push_back(set_parameter(defaults.options, parameter, &written.values.at(flag), context));
    } else if (flag == "temp" || flag.starts_with("top") || flag == "min-p") {  // the others are off
      built_in.push_back(set_parameter(defaults.options, parameter, nullptr, context));
    }
  }
  if (!written.suppressed.empty()) from_model.push_back(fmt::format("{} suppressed tokens", written.suppressed.size()));

  std::vector<std::string> parts;
  const auto add_part = [&](const char* source, const std::vector<std::string>& values) {
    if (!values.empty()) parts.push_back(fmt::format("{}: {}", source, fmt::join(values, ", ")));
  };
  add_part("from flags", from_flags);
  add_part("from the model", from_model);
  add_part("by default", built_in);
  add_part("in the model but not supported", written.left_out);
  defaults.summary = fmt::format("{}", fmt::join(parts, "; "));
  return defaults;
}

}  // namespace hotrow

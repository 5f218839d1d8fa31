#include "runtime/hub/file_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/tokenizer/pattern.h"

namespace hotrow::hub {
namespace {

constexpr std::string_view extension = ".gguf", pack_extension = ".hotrow";
constexpr size_t max_choices_shown = 60;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string_view last_match(const Pattern& pattern, std::string_view text) {
  std::string_view last;
  pattern.segment(text, [&](std::string_view segment, bool matched) { last = matched ? segment : last; });
  return last;
}

std::string_view file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// A model in one file, STEM.gguf or STEM.hotrow, or in several, STEM-00001-of-0000N.gguf.
struct FileModel {
  std::string stem;
  int parts = 0;    // 0 if it is not split
  std::string tag;  // the quantisation that its name gives, such as "Q4_K_M" or "UD-IQ2_XXS"; may be empty
  std::vector<std::string_view> files;  // those that are listed, in order
  bool is_draft = false;                // for speculative decoding with another model
  bool is_pack = false;
};

// As in mtp-MODEL-Q8_0.gguf.
bool has_draft_prefix(std::string_view path) {
  static const Pattern prefix = Pattern::regex("(?i)^(mtp|eagle3|dflash|dspark)[-_.]");
  return !last_match(prefix, file_name(path)).empty();
}

// A draft's kind later in the name, or as its folder. MODEL-MTP-Q4_K_M.gguf, in capitals, is a whole model that keeps
// those layers, as it is to llama.cpp.
bool has_draft_word(std::string_view path) {
  static const Pattern word = Pattern::regex("(?i:(^|/)mtp/)|[-_.](mtp|(?i:eagle3|dflash|dspark))(?=[-_.][^/]*$)");
  return !last_match(word, path).empty();
}

// Block scales and the tensors that are kept finer add up to a bit for each weight.
double bits_for_tag(std::string_view tag) {
  const size_t start = tag.find_first_of("0123456789");
  const int bits = start == tag.npos ? 16 : std::atoi(std::string(tag.substr(start, 2)).c_str());
  return bits < 16 ? bits + 1 : bits;
}

std::string_view tag_of(std::string_view stem) {
  static const Pattern quantisation =
      Pattern::regex("(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q[0-9]|B?FP?16|FP?32|(?:MX|NV)FP4)[a-z0-9_]*");
  return last_match(quantisation, stem);
}

std::vector<FileModel> find_models(const Listing& listing) {
  static const Pattern part_number = Pattern::regex("-[0-9]{5}-of-[0-9]{5}$");
  std::map<std::pair<std::string_view, int>, FileModel> found;
  for (const auto& [name, file] : listing) {
    const std::string lower = lower_case(file_name(name));
    if (!lower.ends_with(extension) || lower.find("mmproj") != lower.npos) continue;  // that is a vision encoder
    std::string_view stem = std::string_view(name).substr(0, name.size() - extension.size());
    const std::string_view suffix = last_match(part_number, stem);
    const int parts = suffix.empty() ? 0 : std::stoi(std::string(suffix.substr(suffix.size() - 5)));
    if (parts > 0) stem.remove_suffix(suffix.size());
    const std::string_view tag = tag_of(stem);
    if (tag.empty() && lower.find("imatrix") != lower.npos) continue;  // the statistics behind a quantisation
    found.try_emplace({stem, parts}, FileModel{std::string(stem), parts, std::string(tag)})
        .first->second.files.push_back(name);
  }
  const bool has_plain_name = std::any_of(found.begin(), found.end(), [](const auto& entry) {
    return !has_draft_prefix(entry.second.files.front()) && !has_draft_word(entry.second.files.front());
  });
  std::vector<FileModel> models;
  for (auto& [key, model] : found) {
    model.is_draft = has_draft_prefix(model.files.front()) || (has_plain_name && has_draft_word(model.files.front()));
    if (model.is_draft) model.tag.clear();                                     // only its file name selects it
    if (model.parts > 0 && found.contains({key.first, 0})) model.tag.clear();  // the tag goes to its copy in one file
    models.push_back(std::move(model));
  }
  for (const auto& [name, file] : listing) {
    if (lower_case(name).ends_with(pack_extension)) models.push_back({.files = {name}, .is_pack = true});
  }
  return models;
}

// The models that fit `tag` in the strictest way that any does.
std::vector<const FileModel*> select(const std::vector<FileModel>& models, std::string_view tag) {
  const std::string wanted = lower_case(tag);
  const auto closeness = [&](const FileModel& model) {
    const auto has_file = [&](auto fits) { return std::any_of(model.files.begin(), model.files.end(), fits); };
    if (tag.empty()) return model.is_draft ? 0 : model.is_pack ? 2 : 3;
    if (has_file([&](std::string_view name) { return name == tag; })) return 3;
    if (lower_case(model.tag) == wanted || has_file([&](auto name) { return lower_case(name) == wanted; })) return 2;
    const bool in_folder = has_file([&](std::string_view name) { return lower_case(file_name(name)) == wanted; });
    return in_folder || lower_case(model.tag) == "ud-" + wanted ? 1 : 0;
  };
  std::vector<const FileModel*> by_closeness[4];
  for (const FileModel& model : models) by_closeness[closeness(model)].push_back(&model);
  for (int level = 3; level > 1; --level) {
    if (!by_closeness[level].empty()) return by_closeness[level];
  }
  return by_closeness[1];
}

// What to write after the colon for each of `models`: its tag if no other has it, else its file.
std::string describe_choices(const std::vector<const FileModel*>& models) {
  std::map<std::string, int> uses;
  for (const FileModel* model : models) ++uses[lower_case(model->tag)];
  std::vector<std::string> choices;
  for (const FileModel* model : models) {
    const bool unique = !model->tag.empty() && uses[lower_case(model->tag)] == 1;
    choices.push_back(printable(unique ? model->tag : model->files.front()));
  }
  if (choices.size() > max_choices_shown) {
    choices.resize(max_choices_shown);
    choices.push_back(fmt::format("and {} more", models.size() - max_choices_shown));
  }
  return fmt::format("{}", fmt::join(choices, ", "));
}

std::vector<const FileModel*> packs_among(const std::vector<FileModel>& models) {
  std::vector<const FileModel*> packs;
  for (const FileModel& model : models) {
    if (model.is_pack) packs.push_back(&model);
  }
  return packs;
}

const FileModel& choose_model(const std::vector<FileModel>& models, const ModelName& name) {
  std::vector<const FileModel*> fitting = select(models, name.tag);
  if (fitting.size() == 1) return *fitting.front();
  const bool wants_pack = lower_case(name.tag).ends_with(pack_extension);
  const std::vector<const FileModel*> offered = wants_pack ? packs_among(models) : select(models, "");
  const std::string_view kind = wants_pack || (!offered.empty() && offered.front()->is_pack) ? "pack" : "GGUF model";
  if (offered.empty()) {
    throw Error(fmt::format("{} has no {}s", name.id(), kind),
                fmt::format("leave out \":{}\", or give a repository of {} files", name.tag,
                            wants_pack ? pack_extension : "GGUF"));
  }
  std::string problem = fmt::format("{} has {} {}s that fit {}", name.id(), fitting.size(), kind, name.tag);
  if (name.tag.empty()) problem = fmt::format("{} has {} {}s and no safetensors", name.id(), fitting.size(), kind);
  if (fitting.empty()) {
    problem = fmt::format("{} has no {} {}", name.id(), kind, name.tag);
    fitting = offered;
  }
  throw Error(problem, fmt::format("write {}:TAG, where TAG is one of {}", name.id(), describe_choices(fitting)));
}

}  // namespace

bool has_file_models(const Listing& listing) { return !select(find_models(listing), "").empty(); }

std::string choose_mtp_head(const Listing& listing, const ModelName& model) {
  static const Pattern mtp = Pattern::regex("(?i)(^|[-_./])mtp[-_./]");
  const std::vector<FileModel> models = find_models(listing);
  const double bits = bits_for_tag(choose_model(models, model).tag);
  const auto distance = [&](const FileModel& head) { return std::abs(bits_for_tag(tag_of(head.stem)) - bits); };
  const FileModel* best = nullptr;
  for (const FileModel& each : models) {
    if (!each.is_draft || last_match(mtp, each.files.front()).empty()) continue;
    if (best == nullptr || distance(each) < distance(*best)) best = &each;
  }
  return best != nullptr ? std::string(best->files.front()) : "";
}

std::string smaller_gguf_tag(const Listing& listing, uint64_t bytes) {
  const auto distance = [](const std::string& tag) {
    return lower_case(tag) == "q4_k_m" ? -1 : std::abs(bits_for_tag(tag) - bits_for_tag("Q4_K_M"));
  };
  std::string best;
  for (const FileModel& model : find_models(listing)) {
    uint64_t size = 0;
    for (const std::string_view name : model.files) size += listing.at(std::string(name)).size;
    if (size >= bytes || model.tag.empty()) continue;
    if (best.empty() || distance(model.tag) < distance(best)) best = model.tag;
  }
  return best;
}

FileChoice choose_files(const Listing& listing, const ModelName& model) {
  const std::vector<FileModel> models = find_models(listing);
  const FileModel& chosen = choose_model(models, model);
  FileChoice choice{.parts = {chosen.files.begin(), chosen.files.end()},
                    .is_pack = chosen.is_pack,
                    .bits_per_weight = chosen.is_pack ? 0 : bits_for_tag(chosen.tag)};
  if (!is_plain_path(choice.parts.front())) {
    throw Error(fmt::format("the name \"{}\" in {} is not a plain path", printable(choice.parts.front()), model.id()),
                "download the file yourself, and give its path");
  }
  choice.parts.resize(std::max(chosen.parts, 1));
  for (int part = 0; part < chosen.parts; ++part) {
    const std::string expected = fmt::format("{}-{:05}-of-{:05}{}", chosen.stem, part + 1, chosen.parts, extension);
    if (choice.parts[part] == expected) continue;
    throw Error(fmt::format("{} lacks {}", model.id(), expected),
                "choose another tag or revision, or ask the model's author to upload it");
  }
  if (!lower_case(chosen.stem).ends_with(".powerinfer")) return choice;
  const std::string folder = chosen.stem.substr(0, chosen.stem.rfind('/') + 1) + "activation/";
  for (const auto& [name, file] : listing) {
    if (name.starts_with(folder) && name.ends_with(".pt") && is_plain_file_name(name.substr(folder.size()))) {
      choice.activation_counts.push_back(name);
    }
  }
  return choice;
}

}  // namespace hotrow::hub

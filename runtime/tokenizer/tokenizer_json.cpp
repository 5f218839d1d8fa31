// Reads a model folder's tokenizer into a Pipeline: the steps that tokenizer.json lists, or the older vocabulary files.

#include <fmt/core.h>

#include <set>
#include <utility>

#include "runtime/base/plain_text.h"
#include "runtime/tokenizer/pipeline.h"
#include "runtime/tokenizer/split_rules.h"
#include "runtime/tokenizer/tokenizer.h"
#include "runtime/tokenizer/tokenizer_document.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr size_t max_steps = 64;  // pre-tokenizers call one another, so their number bounds the stack

[[noreturn]] void refuse(std::string_view what, std::string_view name) {
  throw Error(fmt::format("{} \"{:.100}\" is not supported", what, name),
              "use a model with a byte-level or SentencePiece BPE tokenizer");
}

// Null if absent.
const Json& field(const Json& object, const char* key) {
  static const Json absent;
  return object.contains(key) ? object.at(key) : absent;
}

std::string text(const Json& object, const char* key) { return object.at(key).get<std::string>(); }

bool flag(const Json& object, const char* key, bool otherwise = false) {
  const Json& value = field(object, key);
  return value.is_null() ? otherwise : value.get<bool>();
}

// The steps of one stage in order, with every Sequence opened. `children` is a Sequence's key for its steps.
std::vector<const Json*> steps_of(const Json& stage, const char* children) {
  if (stage.is_null()) return {};
  if (text(stage, "type") != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& child : stage.at(children)) {
    for (const Json* step : steps_of(child, children)) steps.push_back(step);
    if (steps.size() > max_steps) {
      throw Error(fmt::format("there are more than {} {}", max_steps, children), damaged_tokenizer_fix);
    }
  }
  return steps;
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("Regex") ? Pattern::regex(text(pattern, "Regex")) : Pattern::literal(text(pattern, "String"));
}

// Text that a step inserts, perhaps at every character.
std::string read_insertion(const Json& step, const char* key) {
  constexpr size_t max_bytes = 16;
  std::string insertion = text(step, key);
  if (insertion.size() > max_bytes)
    refuse(fmt::format("a step that inserts over {} bytes, such as", max_bytes), insertion);
  return insertion;
}

Delimiter read_delimiter(const Json& step) {
  const std::string name = step.value("behavior", "Isolated");
  if (name == "Removed") return Delimiter::removed;
  if (name == "Isolated") return Delimiter::isolated;
  if (name == "MergedWithPrevious") return Delimiter::merged_with_previous;
  if (name == "MergedWithNext") return Delimiter::merged_with_next;
  if (name == "Contiguous") return Delimiter::contiguous;
  refuse("split behavior", name);
}

SpacePrefix read_space_prefix(const Json& step) {
  const std::string name = step.value("prepend_scheme", "always");
  if (name == "never" || !flag(step, "add_prefix_space", true)) return SpacePrefix::never;
  if (name == "first") return SpacePrefix::first;
  if (name == "always") return SpacePrefix::always;
  refuse("prepend_scheme", name);
}

std::string read_space_marker(const Json& step) {
  std::string marker = text(step, "replacement");
  if (marker.empty() || first_character(marker).size != marker.size()) refuse("Metaspace replacement", marker);
  return marker;
}

Normalizer read_normalizer(const Json& step) {
  const std::string type = text(step, "type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return unicode_normalizer({.composed = type.ends_with('C'), .compatibility = type.starts_with("NFK")});
  }
  if (type == "Prepend") return prepend_normalizer(read_insertion(step, "prepend"));
  if (type == "Replace") return replace_normalizer(read_pattern(step), read_insertion(step, "content"));
  refuse("normalizer", type);
}

PreTokenizer read_pre_tokenizer(const Json& step) {
  const std::string type = text(step, "type");
  if (type == "ByteLevel") return byte_level(flag(step, "add_prefix_space", true), flag(step, "use_regex", true));
  if (type == "Digits") return split_digits(flag(step, "individual_digits"));
  if (type == "Metaspace")
    return metaspace(read_space_marker(step), read_space_prefix(step), flag(step, "split", true));
  if (type == "Punctuation") return split_punctuation(read_delimiter(step));
  if (type == "Split") return split_on(read_pattern(step), read_delimiter(step), flag(step, "invert"));
  refuse("pre-tokenizer", type);
}

Token required_token(const TokenTable& vocabulary, std::string_view spelling, std::string_view user) {
  if (const auto token = vocabulary.find(spelling)) return *token;
  throw Error(fmt::format("{} needs \"{:.100}\", which is not in the vocabulary", user, spelling),
              damaged_tokenizer_fix);
}

std::vector<Bpe::Merge> read_merges(const StringList& parts, const TokenTable& vocabulary) {
  std::vector<Bpe::Merge> merges(parts.size() / 2);
  const auto token = [&](std::string_view spelling) { return required_token(vocabulary, spelling, "a merge"); };
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const std::string_view left = parts[2 * rank], right = parts[2 * rank + 1];
    merges[rank] = {token(left), token(right), token(std::string(left).append(right)), rank};
  }
  return merges;
}

Bpe read_model(TokenizerDocument& document) {
  const Json& model = document.settings.at("model");
  if (const std::string type = model.value("type", "BPE"); type != "BPE") refuse("tokenizer model", type);
  if (!model.at("vocab").is_object() || !model.at("merges").is_array()) {
    throw Error("model.vocab must be an object, and model.merges an array", damaged_tokenizer_fix);
  }
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = field(model, option);
    if (!value.is_null() && value != 0 && value != Json("")) refuse("BPE option", option);
  }
  TokenTable vocabulary(std::move(document.spellings), std::move(document.ids));
  BpeOptions options{.byte_fallback = flag(model, "byte_fallback"),
                     .fuse_unknown = flag(model, "fuse_unk"),
                     .ignore_merges = flag(model, "ignore_merges")};
  // Some byte-level files name an unknown token that they neither have nor need.
  if (!field(model, "unk_token").is_null()) options.unknown = vocabulary.find(text(model, "unk_token"));
  std::vector<Bpe::Merge> merges = read_merges(std::exchange(document.merge_parts, {}), vocabulary);
  return {std::move(vocabulary), std::move(merges), options};
}

Token read_token_id(const Json& id) {
  if (!id.is_number_integer()) throw Error("a token's id is not a whole number", damaged_tokenizer_fix);
  return checked_token_id(id.get<int64_t>());
}

AddedToken read_added_token(const Json& token) {
  return {.content = text(token, "content"),
          .id = read_token_id(token.at("id")),
          .control = flag(token, "special"),
          .normalized = flag(token, "normalized"),
          .single_word = flag(token, "single_word"),
          .strip_left = flag(token, "lstrip"),
          .strip_right = flag(token, "rstrip")};
}

void add_post_processor(const Json& step, Pipeline& pipeline) {
  const std::string type = text(step, "type");
  if (type == "ByteLevel") return;  // it only adjusts offsets
  if (type != "TemplateProcessing") refuse("post-processor", type);
  std::vector<Token> before, after;
  int sequences = 0;
  for (const Json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      ++sequences;
      continue;
    }
    for (const Json& id : step.at("special_tokens").at(text(item.at("SpecialToken"), "id")).at("ids")) {
      (sequences == 0 ? before : after).push_back(read_token_id(id));
    }
  }
  if (sequences != 1) throw Error("the post-processor's template must hold the text once", damaged_tokenizer_fix);
  pipeline.prefix.insert(pipeline.prefix.begin(), before.begin(), before.end());
  pipeline.suffix.insert(pipeline.suffix.end(), after.begin(), after.end());
}

// Streaming needs each token's bytes to be its own, so once tokens are joined only a leading space may go.
PieceDecoder read_decoder(const Json& stage) {
  if (stage.is_null()) return {.space_separated = true, .strips_leading_space = true};
  PieceDecoder decoder;
  bool joined = false;
  for (const Json* step : steps_of(stage, "decoders")) {
    const std::string type = text(*step, "type");
    const bool untouched = !joined && !decoder.byte_fallback;
    if (type == "Fuse") {
      joined = true;
    } else if (type == "ByteLevel" && untouched) {
      decoder.byte_alphabet = joined = true;
    } else if (type == "ByteFallback" && untouched) {
      decoder.byte_fallback = true;
    } else if (type == "Replace" && untouched) {
      decoder.replacements.emplace_back(read_pattern(*step), read_insertion(*step, "content"));
    } else if (type == "Metaspace" && untouched) {
      decoder.replacements.emplace_back(Pattern::literal(read_space_marker(*step)), " ");
      decoder.strips_leading_space = read_space_prefix(*step) != SpacePrefix::never;
    } else if (type == "Strip" && joined && text(*step, "content") == " " && step->at("start") <= 1 &&
               step->at("stop") == 0) {
      decoder.strips_leading_space |= step->at("start") == 1;
    } else {
      refuse("in this place or form, decoder", type);
    }
  }
  return decoder;
}

Pipeline read_pipeline(std::string_view tokenizer_json) {
  TokenizerDocument document(tokenizer_json);
  const Json& settings = document.settings;
  Pipeline pipeline{.model = read_model(document)};
  for (const Json& token : field(settings, "added_tokens")) pipeline.added_tokens.push_back(read_added_token(token));
  for (const Json* step : steps_of(field(settings, "normalizer"), "normalizers")) {
    pipeline.normalizers.push_back(read_normalizer(*step));
  }
  std::set<std::string> respellings;  // each can double a text's length
  for (const Json* step : steps_of(field(settings, "pre_tokenizer"), "pretokenizers")) {
    const std::string type = text(*step, "type");
    if ((type == "ByteLevel" || type == "Metaspace") && !respellings.insert(type).second)
      refuse("a second pre-tokenizer", type);
    pipeline.pre_tokenizers.push_back(read_pre_tokenizer(*step));
  }
  for (const Json* step : steps_of(field(settings, "post_processor"), "processors"))
    add_post_processor(*step, pipeline);
  pipeline.decoder = read_decoder(field(settings, "decoder"));
  return pipeline;
}

TokenTable read_vocabulary_file(const Json& ids_by_spelling) {
  StringList spellings;
  std::vector<Token> ids;
  for (const auto& [spelling, id] : ids_by_spelling.get_ref<const Json::object_t&>()) {
    spellings.push_back(spelling);
    ids.push_back(read_token_id(id));
  }
  return {std::move(spellings), std::move(ids)};
}

std::vector<Bpe::Merge> read_merges_file(std::string_view content, const TokenTable& vocabulary) {
  content = without_bom(content);
  StringList parts;
  while (!content.empty()) {
    std::string_view line = content.substr(0, content.find('\n'));
    content.remove_prefix(std::min(line.size() + 1, content.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty()) add_merge_line(line, parts);
  }
  return read_merges(parts, vocabulary);
}

// A token that tokenizer_config.json gives as a string or as an object. Nothing if it is not a token of the model.
std::optional<AddedToken> read_special_token(const Json& entry, const Pipeline& pipeline) {
  if (entry.is_null()) return std::nullopt;
  Json token = entry.is_object() ? entry : Json{{"content", entry}};
  const std::string content = text(token, "content");
  for (const AddedToken& added : pipeline.added_tokens) {
    if (added.content == content) return added;
  }
  const auto id = pipeline.model.vocabulary().find(content);
  if (!id) return std::nullopt;
  token.update({{"id", *id}, {"special", true}});
  return read_added_token(token);
}

void add_configured_tokens(const Json& config, Pipeline& pipeline) {
  constexpr size_t max_extra_tokens = 4096;  // each is compared with all the added ones
  for (const auto& entry : field(config, "added_tokens_decoder").items()) {
    Json token = entry.value();
    token["id"] = parse_json(entry.key(), "a key of added_tokens_decoder", damaged_tokenizer_fix);
    pipeline.added_tokens.push_back(read_added_token(token));
  }
  const auto add = [&](const Json& entry) {
    std::optional<AddedToken> token = read_special_token(entry, pipeline);
    if (token) pipeline.added_tokens.push_back(*token);
    return token;
  };
  const Json end_of_text = "<|endoftext|>";
  const auto add_marker = [&](const std::string& name, std::vector<Token>& markers) {
    const auto token = add(config.value(name, end_of_text));
    if (!flag(config, ("add_" + name).c_str())) return;
    if (!token) throw Error(fmt::format("the {} is not in the vocabulary", name), damaged_tokenizer_fix);
    markers.push_back(token->id);
  };
  add_marker("bos_token", pipeline.prefix);
  add_marker("eos_token", pipeline.suffix);
  add(config.value("unk_token", end_of_text));
  for (const char* name : {"sep_token", "pad_token", "cls_token", "mask_token"}) add(field(config, name));
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    if (field(config, list).size() > max_extra_tokens) {
      throw Error(fmt::format("there are more than {} {}", max_extra_tokens, list), damaged_tokenizer_fix);
    }
    for (const Json& entry : field(config, list)) add(entry);
  }
}

// Without a tokenizer.json, the name of a class of transformers stands for the steps.
void add_steps_of_class(const Json& config, Pipeline& pipeline) {
  const std::string name =
      field(config, "tokenizer_class").is_null() ? "GPT2Tokenizer" : text(config, "tokenizer_class");
  const bool prefix_space = flag(config, "add_prefix_space");
  if (name.starts_with("GPT2Tokenizer")) {
    pipeline.pre_tokenizers = {byte_level(prefix_space, true)};
  } else if (name.starts_with("Qwen2Tokenizer")) {
    add_split_rule(*find_split_rule("qwen2"), pipeline);
    pipeline.pre_tokenizers.back() = byte_level(prefix_space, false);
  } else {
    throw Error(fmt::format("tokenizer_class \"{:.100}\" needs a tokenizer.json", name),
                "load the tokenizer with transformers, and save it into the folder with save_pretrained()");
  }
}

// Returns `read()`, and names `origin` in its errors.
template <class Read>
auto reading(std::string_view origin, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    throw_json_error(error, origin, damaged_tokenizer_fix);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", origin, error.what()), error.fix());
  }
}

}  // namespace

Tokenizer Tokenizer::from_json(std::string_view tokenizer_json, std::string_view origin) {
  require_utf8(tokenizer_json, origin);
  return reading(origin, [&] { return Tokenizer(read_pipeline(tokenizer_json)); });
}

Tokenizer Tokenizer::from_vocabulary_files(std::string_view vocab_json, std::string_view merges_txt,
                                           std::string_view tokenizer_config_json, std::string_view origin) {
  const std::string vocab_name = fmt::format("{}/vocab.json", origin);
  const std::string config_name = fmt::format("{}/tokenizer_config.json", origin);
  Json ids = parse_json(vocab_json, vocab_name, damaged_tokenizer_fix);
  TokenTable vocabulary = reading(vocab_name, [&] { return read_vocabulary_file(std::exchange(ids, {})); });
  const std::string merges_name = fmt::format("{}/merges.txt", origin);
  require_utf8(merges_txt, merges_name);
  auto merges = reading(merges_name, [&] { return read_merges_file(merges_txt, vocabulary); });
  const Json config =
      parse_json(tokenizer_config_json.empty() ? "{}" : tokenizer_config_json, config_name, damaged_tokenizer_fix);
  return reading(config_name, [&] {
    Pipeline pipeline{.model = Bpe(std::move(vocabulary), std::move(merges), {}), .decoder = {.byte_alphabet = true}};
    add_steps_of_class(config, pipeline);
    add_configured_tokens(config, pipeline);
    return Tokenizer(std::move(pipeline));
  });
}

}  // namespace hotrow

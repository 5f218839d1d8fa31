#include "runtime/tokenizer/gguf_tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/tokenizer/end_spellings.h"
#include "runtime/tokenizer/split_rules.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr size_t max_spelling_bytes = 256 * MiB;  // in all; StringList has 32-bit offsets
constexpr const char* convert_again = "use a newer conversion of the model, or its Hugging Face folder";
constexpr std::string_view space_marker = "▁";

// By GGUF's id.
enum class Type : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

// For a file that names no split rule, or "default", as Ollama's do for most: by architecture, or else by a token.
constexpr std::pair<std::string_view, std::string_view> usual_split_rules[] = {
    {"gpt2", "gpt-2"},           {"opt", "gpt-2"},       {"falcon", "falcon"},     {"olmoe", "olmo"},
    {"qwen2", "qwen2"},          {"qwen3", "qwen2"},     {"qwen3moe", "qwen2"},    {"gpt-oss", "gpt-4o"},
    {"gptoss", "gpt-4o"},        {"mistral3", "tekken"}, {"smollm3", "smaug-bpe"}, {"glm4moe", "glm4"},
    {"minimax-m2", "minimax-m2"}};
constexpr std::pair<std::string_view, std::string_view> telling_tokens[] = {{"<|start_header_id|>", "llama-bpe"},
                                                                            {"[TOOL_CALLS]", "tekken"}};

// What a file cannot say, or Ollama's do not, of an architecture's tokenizer.
struct TokenizerTraits {
  std::string_view architecture;
  bool space_prefix = true;          // for SentencePiece, unless the file says otherwise
  bool markers_strip_right = false;  // for SentencePiece: chat markers swallow the line break after them
  bool lists_image_token = false;    // which the embedding may have no row for
};
constexpr TokenizerTraits tokenizer_traits[] = {
    {.architecture = "gemma3", .space_prefix = false, .lists_image_token = true},
    {.architecture = "gemma4", .space_prefix = false},
    {.architecture = "phi3", .markers_strip_right = true}};

TokenizerTraits traits_of(const GgufHeader& header) {
  const std::string_view architecture = header.text("general.architecture").value_or("");
  const auto found = std::ranges::find(tokenizer_traits, architecture, &TokenizerTraits::architecture);
  return found != std::end(tokenizer_traits) ? *found : TokenizerTraits();
}

std::vector<std::string_view> read_spellings(const GgufHeader& header) {
  std::vector<std::string_view> spellings = header.texts("tokenizer.ggml.tokens");
  const auto embedding = std::ranges::find(header.tensors(), "token_embd.weight", &GgufHeader::Tensor::name);
  if (traits_of(header).lists_image_token && embedding != header.tensors().end() && !embedding->shape.empty()) {
    spellings.resize(std::min(spellings.size(), embedding->shape.front()));
  }
  return spellings;
}

// The vocabulary as the file lists it.
class TokenList {
 public:
  explicit TokenList(const GgufHeader& header);

  bool is_sentencepiece() const { return is_sentencepiece_; }
  // Gemma 4's vocabulary is spelled as SentencePiece's are, but lists its merges.
  bool is_gemma4() const { return is_gemma4_; }
  Token size() const { return static_cast<Token>(spellings_.size()); }
  std::string_view spelling(Token id) const { return spellings_[id]; }
  bool contains(std::string_view text) const { return std::ranges::find(spellings_, text) != spellings_.end(); }
  Type type(Token id) const { return types_[id]; }
  bool is_control(Token id) const { return type(id) == Type::control || type(id) == Type::unknown; }
  // One number for each token. All are `otherwise` if the key is absent.
  std::vector<double> numbers(const char* key, double otherwise) const;
  // The id under a key, or else `otherwise`. Nothing if that has no token: published files have such ids.
  std::optional<Token> marker(const std::string& key, Token otherwise = -1) const;

 private:
  Type checked_type(Token id, double stored) const;

  const GgufHeader& header_;
  bool is_sentencepiece_ = false;
  bool is_gemma4_ = false;
  std::vector<std::string_view> spellings_;
  std::vector<Type> types_;
};

TokenList::TokenList(const GgufHeader& header) : header_(header), spellings_(read_spellings(header)) {
  const auto model = header.text("tokenizer.ggml.model");
  if (!model || spellings_.empty()) {
    header.refuse("it has no tokenizer", "give a whole model, or the first part of a split one");
  }
  is_gemma4_ = model == "gemma4" || (model == "llama" && header.text("tokenizer.ggml.pre") == "gemma4");  // Ollama's
  is_sentencepiece_ = model == "llama" || is_gemma4_;
  if (!is_sentencepiece_ && model != "gpt2") {
    header.refuse(fmt::format("the tokenizer \"{}\" is not supported", printable(*model)),
                  "use a model whose tokenizer.ggml.model is llama (SentencePiece), gpt2 (byte-level BPE) or gemma4");
  }
  size_t bytes = 0;
  for (const std::string_view spelling : spellings_) bytes += spelling.size();
  if (spellings_.size() > token_id_limit || bytes > max_spelling_bytes) {
    header.refuse(fmt::format("it has {} tokens in {}, and the limit is {} in {}", spellings_.size(),
                              format_bytes(bytes), token_id_limit, format_bytes(max_spelling_bytes)));
  }
  const std::vector<double> stored = numbers("tokenizer.ggml.token_type", static_cast<double>(Type::normal));
  types_.resize(stored.size());
  for (Token id = 0; id < size(); ++id) types_[id] = checked_type(id, stored[id]);
}

Type TokenList::checked_type(Token id, double stored) const {
  if (!(stored >= static_cast<double>(Type::normal) && stored <= static_cast<double>(Type::byte))) {
    header_.refuse(fmt::format("token {} has the unknown type {}", id, stored));
  }
  const std::string_view text = spelling(id);
  // Converters pad the list to the embedding's length. The old ones do not mark the padding as unused.
  if (text.empty() || (text.starts_with("[PAD") && text == fmt::format("[PAD{}]", id))) return Type::unused;
  return is_turn_end(text) ? Type::control : static_cast<Type>(static_cast<int>(stored));
}

std::vector<double> TokenList::numbers(const char* key, double otherwise) const {
  std::vector<double> values = header_.numbers(key);
  if (!header_.has(key)) values.resize(spellings_.size(), otherwise);
  if (values.size() < spellings_.size()) {
    header_.refuse(fmt::format("{} has {} values for {} tokens", key, values.size(), size()));
  }
  values.resize(spellings_.size());
  return values;
}

std::optional<Token> TokenList::marker(const std::string& key, Token otherwise) const {
  const double id = header_.number(key).value_or(otherwise);
  if (!(id >= 0 && id < size()) || type(static_cast<Token>(id)) == Type::unused) return std::nullopt;
  return static_cast<Token>(id);
}

Token default_bos(const TokenList& tokens) { return tokens.is_gemma4() ? 2 : tokens.is_sentencepiece() ? 1 : 11; }
Token default_eos(const TokenList& tokens) { return tokens.is_gemma4() ? 1 : tokens.is_sentencepiece() ? 2 : 11; }

// The tokens that merging can give. SentencePiece joins whatever spells one, so text could forge a control token.
TokenTable read_vocabulary(const TokenList& tokens) {
  StringList spellings;
  std::vector<Token> ids;
  ids.reserve(tokens.size());
  for (Token id = 0; id < tokens.size(); ++id) {
    if (tokens.type(id) == Type::unused || (tokens.is_sentencepiece() && tokens.is_control(id))) continue;
    spellings.push_back(tokens.spelling(id));
    ids.push_back(id);
  }
  return {std::move(spellings), std::move(ids)};
}

std::vector<Bpe::Merge> read_merges(const GgufHeader& header, const TokenTable& vocabulary, Reporter& reporter) {
  if (!header.has("tokenizer.ggml.merges")) header.refuse("it has no tokenizer.ggml.merges", convert_again);
  const std::vector<std::string_view> lines = header.texts("tokenizer.ggml.merges");
  std::vector<Bpe::Merge> merges;
  merges.reserve(lines.size());
  std::string spelling;
  for (uint32_t rank = 0; rank < lines.size(); ++rank) {
    const std::string_view line = lines[rank];
    const size_t space = line.find(' ', 1);  // the left token may itself be a space
    if (space == line.npos) continue;
    const auto left = vocabulary.find(line.substr(0, space)), right = vocabulary.find(line.substr(space + 1));
    const auto joined = vocabulary.find(spelling.assign(line).erase(space, 1));
    if (left && right && joined) merges.push_back({*left, *right, *joined, rank});
  }
  // Not an error, since llama.cpp runs such files: a converter may cut or respell the vocabulary, and keep the merges.
  if (merges.size() < lines.size()) {
    reporter.note(fmt::format("warning: {}: {} of its {} merges do not join two tokens into a third, and are ignored",
                              header.origin(), lines.size() - merges.size(), lines.size()));
  }
  return merges;
}

Bpe read_sentencepiece_model(const GgufHeader& header, const TokenList& tokens, Reporter& reporter) {
  const BpeOptions options{
      .byte_fallback = true, .unknown = tokens.marker("tokenizer.ggml.unknown_token_id", 0), .fuse_unknown = true};
  TokenTable vocabulary = read_vocabulary(tokens);
  if (tokens.is_gemma4()) {
    std::vector<Bpe::Merge> merges = read_merges(header, vocabulary, reporter);
    return {std::move(vocabulary), std::move(merges), options};
  }
  std::vector<float> scores;
  scores.reserve(tokens.size());
  for (const double score : tokens.numbers("tokenizer.ggml.scores", 0)) {
    if (std::isnan(score)) header.refuse(fmt::format("the score of token {} is not a number", scores.size()));
    scores.push_back(static_cast<float>(score));
  }
  return Bpe::by_score(std::move(vocabulary), std::move(scores), options);
}

Pipeline read_sentencepiece(const GgufHeader& header, const TokenList& tokens, Reporter& reporter) {
  Pipeline pipeline{.model = read_sentencepiece_model(header, tokens, reporter)};

  // Normalizers see each stretch between added tokens, so each of those gets the space, as in llama.cpp.
  const bool space_prefix =
      !tokens.is_gemma4() &&
      header.number("tokenizer.ggml.add_space_prefix").value_or(traits_of(header).space_prefix) != 0;
  if (space_prefix) pipeline.normalizers.push_back(prepend_normalizer(" "));
  pipeline.normalizers.push_back(replace_normalizer(Pattern::literal(" "), std::string(space_marker)));
  pipeline.decoder = {.replacements = {{Pattern::literal(space_marker), " "}},
                      .byte_fallback = true,
                      .strips_leading_space = space_prefix};
  return pipeline;
}

std::string_view usual_split_rule(const GgufHeader& header, const TokenList& tokens) {
  for (const auto& [architecture, rule] : usual_split_rules) {
    if (header.text("general.architecture") == architecture) return rule;
  }
  for (const auto& [spelling, rule] : telling_tokens) {
    if (tokens.contains(spelling)) return rule;
  }
  return "default";
}

const SplitRule& read_split_rule(const GgufHeader& header, const TokenList& tokens, Reporter& reporter) {
  std::string_view name = header.text("tokenizer.ggml.pre").value_or("");
  if (name == "default") name = usual_split_rule(header, tokens);
  if (name.empty()) {
    name = usual_split_rule(header, tokens);
    if (!header.is_powerinfer() || name == "default") {  // PowerInfer's converter never writes the key
      reporter.note(
          fmt::format("warning: {} has no tokenizer.ggml.pre, so words are split by the \"{}\" rule, which "
                      "may lower the quality; {}",
                      header.origin(), name, convert_again));
    }
  }
  if (const SplitRule* rule = find_split_rule(name)) return *rule;
  header.refuse(fmt::format("the split rule \"{}\" (tokenizer.ggml.pre) is not supported", printable(name)),
                "use the model's Hugging Face folder, whose tokenizer.json spells the rule out");
}

Pipeline read_byte_level(const GgufHeader& header, const TokenList& tokens, const SplitRule& rule, Reporter& reporter) {
  TokenTable vocabulary = read_vocabulary(tokens);
  std::vector<Bpe::Merge> merges = read_merges(header, vocabulary, reporter);
  Pipeline pipeline{.model = Bpe(std::move(vocabulary), std::move(merges), {.ignore_merges = rule.ignore_merges}),
                    .decoder = {.byte_alphabet = true, .plain_added_tokens = true}};
  add_split_rule(rule, pipeline);
  return pipeline;
}

std::vector<AddedToken> read_added_tokens(const GgufHeader& header, const TokenList& tokens) {
  const bool strips = tokens.is_sentencepiece() && traits_of(header).markers_strip_right;
  std::vector<AddedToken> added;
  for (Token id = 0; id < tokens.size(); ++id) {
    if (!tokens.is_control(id) && tokens.type(id) != Type::user_defined) continue;
    const std::string_view text = tokens.spelling(id);
    added.push_back({.content = std::string(text),
                     .id = id,
                     .control = tokens.is_control(id),
                     .strip_right = strips && text != "<unk>" && text != "<s>" && text != "<|endoftext|>"});
  }
  return added;
}

// The "bos" or "eos" token, if it is to be added to every text.
std::vector<Token> read_marker(const GgufHeader& header, const TokenList& tokens, std::string_view name,
                               bool added_by_default, Token default_id) {
  const bool required = tokens.is_gemma4() && name == "bos";  // its first files deny it
  if (!required && header.number(fmt::format("tokenizer.ggml.add_{}_token", name)).value_or(added_by_default) == 0)
    return {};
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", name);
  const auto id = tokens.marker(key, default_id);
  if (!id) header.refuse(fmt::format("{} is not the id of a token", key), convert_again);
  return {*id};
}

Pipeline read_pipeline(const GgufHeader& header, Reporter& reporter) {
  const TokenList tokens(header);
  for (Token id = 0; id < tokens.size(); ++id) {
    const std::string_view text = tokens.spelling(id);
    if (tokens.type(id) == Type::unused || valid_utf8_length(text) == text.size()) continue;
    header.refuse(fmt::format("token {} is not valid UTF-8", id), convert_again);
  }
  const SplitRule* rule = tokens.is_sentencepiece() ? nullptr : &read_split_rule(header, tokens, reporter);
  Pipeline pipeline =
      rule ? read_byte_level(header, tokens, *rule, reporter) : read_sentencepiece(header, tokens, reporter);
  pipeline.added_tokens = read_added_tokens(header, tokens);
  pipeline.prefix = read_marker(header, tokens, "bos", !rule || rule->adds_bos, default_bos(tokens));
  pipeline.suffix = read_marker(header, tokens, "eos", false, default_eos(tokens));
  return pipeline;
}

}  // namespace

Tokenizer gguf_tokenizer(const GgufHeader& header, Reporter& reporter) {
  return Tokenizer(read_pipeline(header, reporter));
}

std::vector<Token> gguf_end_tokens(const GgufHeader& header) {
  const TokenList tokens(header);
  std::set<Token> ends;
  for (const char* name : {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    if (const auto id = tokens.marker(fmt::format("tokenizer.ggml.{}_token_id", name))) ends.insert(*id);
  }
  for (const double id : header.numbers("tokenizer.ggml.eos_token_ids")) {  // Ollama's
    if (id >= 0 && id < tokens.size()) ends.insert(static_cast<Token>(id));
  }
  // Without the key, the default counts unless it is plain text: id 11 is Falcon's EOS, but GPT-2's comma.
  if (const auto id = tokens.marker("tokenizer.ggml.eos_token_id", default_eos(tokens))) {
    if (tokens.is_sentencepiece() || tokens.type(*id) != Type::normal) ends.insert(*id);
  }
  // In gpt-oss it ends one message of several in a turn, even if a key names it.
  if (tokens.contains("<|return|>")) std::erase_if(ends, [&](Token id) { return tokens.spelling(id) == "<|end|>"; });
  return {ends.begin(), ends.end()};
}

}  // namespace hotrow

#include "runtime/tokenizer/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/tokenizer/pipeline.h"
#include "runtime/tokenizer/prompt_limit.h"
#include "runtime/tokenizer/token_count_bound.h"

namespace hotrow {
namespace {

constexpr size_t max_text_bytes = 512 * MiB;  // positions in a word are 32-bit, and respelling can triple its size

// A normalizer may shorten a text, so a token is allowed this many bytes even if none is as long.
constexpr size_t least_bytes_per_token = 64;
constexpr size_t spare_tokens = 4096;

enum class Kind : uint8_t { absent, ordinary, added, control };

void require_encodable(std::string_view text) {
  if (text.size() > max_text_bytes) {
    throw Error(fmt::format("the text is {}, and the tokenizer takes at most {}", format_bytes(text.size()),
                            format_bytes(max_text_bytes)),
                "split the text into smaller parts");
  }
}

std::string normalize(std::string_view text, std::span<const Normalizer> steps) {
  std::string result(text);
  for (const Normalizer& step : steps) {
    result = step(result);
    require_bounded_growth(text, result);
  }
  return result;
}

void pre_tokenize(Word word, std::span<const PreTokenizer> steps, const WordHandler& handle) {
  if (steps.empty()) return handle(word);
  steps.front()(word, [&](Word part) { pre_tokenize(part, steps.subspan(1), handle); });
}

AddedTokenMatcher make_matcher(const Pipeline& pipeline, bool normalized) {
  std::vector<AddedToken> tokens;
  for (const AddedToken& token : pipeline.added_tokens) {
    if (token.normalized != normalized) continue;
    tokens.push_back(token);
    if (normalized) tokens.back().content = normalize(token.content, pipeline.normalizers);
  }
  return AddedTokenMatcher(std::move(tokens));
}

}  // namespace

struct Tokenizer::State {
  explicit State(Pipeline described);

  Pipeline pipeline;
  AddedTokenMatcher raw_tokens, normalized_tokens;
  std::vector<Kind> kinds;  // [id]
  StringList pieces;        // [id]
  TokenCountBound count_bound;
  size_t most_bytes_per_token = least_bytes_per_token;
};

Tokenizer::State::State(Pipeline described)
    : pipeline(std::move(described)),
      raw_tokens(make_matcher(pipeline, false)),
      normalized_tokens(make_matcher(pipeline, true)) {
  std::vector<std::string_view> spellings;
  const auto define = [&](size_t id, std::string_view spelling, Kind kind) {
    spellings.resize(std::max(spellings.size(), id + 1));
    kinds.resize(spellings.size(), Kind::absent);
    spellings[id] = spelling;
    kinds[id] = kind;
  };
  const TokenTable& vocabulary = pipeline.model.vocabulary();
  spellings.reserve(vocabulary.entries() + pipeline.added_tokens.size());
  for (size_t i = 0; i < vocabulary.entries(); ++i) {
    define(vocabulary.id(i), vocabulary.spelling(i), Kind::ordinary);
    count_bound.add_token(vocabulary.spelling(i));
  }
  for (const AddedToken& token : pipeline.added_tokens) {
    define(token.id, token.content, token.control ? Kind::control : Kind::added);
  }
  for (size_t id = 0; id < spellings.size(); ++id) {
    pieces.push_back(spellings[id].empty() ? "" : pipeline.decoder.decode(spellings[id], kinds[id] != Kind::ordinary));
    most_bytes_per_token = std::max(most_bytes_per_token, pieces[id].size());
  }
}

Tokenizer::Tokenizer(Pipeline pipeline) : state_(std::make_unique<State>(std::move(pipeline))) {
  for (const auto* tokens : {&state_->pipeline.prefix, &state_->pipeline.suffix}) {
    for (const Token token : *tokens) {
      if (has_token(token)) continue;
      throw Error(fmt::format("id {} is added to every text, but has no token", token), "download the model again");
    }
  }
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  if (options.context) require_room(text.size(), *options.context);
  require_encodable(text);
  const Pipeline& pipeline = state_->pipeline;
  std::vector<Token> tokens;
  Bpe::Workspace work;
  const auto require_at_most = [&](size_t count) {
    if (options.context) require_countable(count, *options.context);
  };
  const std::function<void(Token)> add_token = [&](Token token) {
    tokens.push_back(token);
    require_at_most(tokens.size());
  };
  const size_t most = options.context ? most_counted_tokens(*options.context) : SIZE_MAX;
  const auto encodable = [&](std::string_view character) { return pipeline.model.can_encode(character); };
  const WordHandler add_word = [&](Word word) {
    if (tokens.size() + word.text.size() > most) {
      require_at_most(tokens.size() + state_->count_bound.least_tokens(word.text, most + 1, encodable));
    }
    pipeline.model.encode(word.text, work, tokens);
    require_at_most(tokens.size());
  };
  const auto add_raw_text = [&](std::string_view raw) {
    const std::string normalized = normalize(raw, pipeline.normalizers);
    const auto add_normalized_text = [&](std::string_view part) {
      const bool starts_input = raw.data() == text.data() && part.data() == normalized.data();
      pre_tokenize({part, starts_input}, pipeline.pre_tokenizers, add_word);
    };
    state_->normalized_tokens.split(normalized, options.parse_special, add_normalized_text, add_token);
  };

  if (options.add_special) tokens = pipeline.prefix;
  state_->raw_tokens.split(text, options.parse_special, add_raw_text, add_token);
  if (options.add_special) tokens.insert(tokens.end(), pipeline.suffix.begin(), pipeline.suffix.end());
  return tokens;
}

void Tokenizer::require_room(size_t text_bytes, size_t context) const {
  if (text_bytes / state_->most_bytes_per_token <= context + spare_tokens) return;
  throw PromptTooLong(format_bytes(text_bytes) + " of text", context);
}

std::string_view Tokenizer::piece(Token token) const { return has_token(token) ? state_->pieces[token] : ""; }

bool Tokenizer::has_token(Token token) const {
  return token >= 0 && token < std::ssize(state_->kinds) && state_->kinds[token] != Kind::absent;
}

bool Tokenizer::is_control(Token token) const { return has_token(token) && state_->kinds[token] == Kind::control; }

std::optional<Token> Tokenizer::find(std::string_view content) const {
  for (const AddedToken& token : state_->pipeline.added_tokens) {
    if (token.content == content) return token.id;
  }
  return state_->pipeline.model.vocabulary().find(content);
}

const std::vector<AddedToken>& Tokenizer::added_tokens() const { return state_->pipeline.added_tokens; }

size_t Tokenizer::size() const { return state_->kinds.size(); }

bool Tokenizer::strips_leading_space() const { return state_->pipeline.decoder.strips_leading_space; }

}  // namespace hotrow

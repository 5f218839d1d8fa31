#include "runtime/generation/token_rules.h"

#include "runtime/base/json.h"
#include "runtime/model/end_tokens.h"

namespace hotrow {
namespace {

std::vector<std::string> written_stop_strings(const Model& model) {
  std::vector<std::string> stops;
  const auto config = model.documents.find("generation_config.json");
  if (config == model.documents.end()) return stops;
  read_json(config->second, (model.path / config->first).native(), "download the model again", [&](const Json& keys) {
    if (!keys.is_object()) return;
    for (const Json& stop : keys.value("stop_strings", Json())) stops.push_back(stop);  // a list, one string or null
  });
  return stops;
}

std::vector<Token> ids_without_tokens(const Tokenizer& tokenizer, size_t vocabulary) {
  std::vector<Token> ids;
  for (Token id = 0; static_cast<size_t>(id) < vocabulary; ++id) {
    if (!tokenizer.has_token(id)) ids.push_back(id);
  }
  return ids;
}

}  // namespace

TokenRules::TokenRules(const Model& model, const Tokenizer& its_tokenizer)
    : tokenizer(its_tokenizer),
      vocabulary(model.config.vocabulary),
      width(model.config.vocabulary_width),
      end_tokens(hotrow::end_tokens(model, tokenizer)),
      end_strings(written_stop_strings(model)),
      padding(ids_without_tokens(tokenizer, vocabulary)) {}

const TokenTrie& TokenRules::trie() const {
  std::call_once(trie_built_, [&] { trie_.emplace(tokenizer, end_tokens); });
  return *trie_;
}

}  // namespace hotrow

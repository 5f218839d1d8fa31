#include "runtime/model/end_tokens.h"

#include <limits>
#include <set>

#include "runtime/model/documents.h"
#include "runtime/model/settings.h"
#include "runtime/tokenizer/end_spellings.h"
#include "runtime/tokenizer/gguf_tokenizer.h"

namespace hotrow {
namespace {

void add_named_ends(const Json& document, const Tokenizer& tokenizer, std::set<Token>& ends) {
  const auto add_spelled = [&](const Json& token) {
    if (token.is_null()) return;
    const Json& spelling = token.is_object() ? token.at("content") : token;
    if (const auto id = tokenizer.find(spelling.get<std::string>())) ends.insert(*id);
  };
  for (const std::string name : {"eos_token", "eot_token", "eom_token"}) {
    add_spelled(document.value(name, Json()));
    for (const Json& id : document.value(name + "_id", Json())) {  // a list, one id or null
      const auto number = id.get<double>();                        // some files write -1 for none
      if (number >= 0 && number <= std::numeric_limits<Token>::max()) ends.insert(static_cast<Token>(number));
    }
  }
  for (const Json& text : document.value("stop_strings", Json())) add_spelled(text);
}

}  // namespace

std::vector<Token> end_tokens(const Model& model, const Tokenizer& tokenizer) {
  std::set<Token> ends = spelled_end_tokens(tokenizer);
  for (const char* name :
       {"config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"}) {
    const auto found = model.documents.find(name);
    if (found == model.documents.end()) continue;
    read_json(with_finite_numbers(found->second), (model.path / name).native(), Settings::damaged_fix,
              [&](const Json& document) {
                if (!document.is_object()) return;
                add_named_ends(document, tokenizer, ends);
                if (const Json text = document.value("text_config", Json()); text.is_object()) {
                  add_named_ends(text, tokenizer, ends);
                }
              });
  }
  if (const auto header = model.documents.find(gguf_document); header != model.documents.end()) {
    for (const Token id : gguf_end_tokens({bytes_of(header->second), model.path})) ends.insert(id);
  }
  return {ends.begin(), ends.end()};
}

}  // namespace hotrow

#pragma once

#include "apps/cli/sampling_flags.h"
#include "apps/cli/terminal.h"
#include "runtime/base/ordered_json.h"
#include "runtime/generation/session.h"

// What `run` and `chat` share: the flags that shape an answer, and its figures.
namespace hotrow::app {

class AnswerFlags {
 public:
  explicit AnswerFlags(Flags& flags);

  // After parsing, and before the model is loaded: refuses what is wrong.
  void check();
  // Shows the load report, with the line of the sampling values that it settles. It comes before options().
  void resolve(Engine& engine, TerminalReporter& reporter);

  // Without --seed, each call has a new one.
  GenerationOptions options() const;
  size_t max_tokens() const { return static_cast<size_t>(max_tokens_); }
  // Each is null or empty without its flag. The last comes from either of the others.
  const std::shared_ptr<const OrderedJson>& schema() const { return schema_; }
  const std::string& gbnf() const { return gbnf_; }
  const std::shared_ptr<const Grammar>& grammar() const { return grammar_; }
  bool json() const { return json_; }

 private:
  SamplingFlags sampling_;
  int64_t max_tokens_ = -1;
  std::vector<std::string> stops_;
  std::shared_ptr<const OrderedJson> schema_;
  std::string gbnf_;
  std::shared_ptr<const Grammar> grammar_;
  std::optional<size_t> top_logprobs_;
  bool json_ = false;
};

// The fields of --json that both commands have.
nlohmann::json turn_json(const Turn& turn, const GenerationOptions& options, const Tokenizer& tokenizer);

// A clause for an answer's line of figures; empty if it had no draft tokens.
std::string describe_drafts(const Ending& ending);

void note_full_context(const Ending& ending, size_t context, Reporter& reporter);

}  // namespace hotrow::app

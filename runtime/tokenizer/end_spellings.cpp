#include "runtime/tokenizer/end_spellings.h"

#include <algorithm>

namespace hotrow {
namespace {

constexpr std::string_view turn_ends[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",       "<|eom_id|>",         "<|im_end|>",
    "<|end|>",       "<end_of_turn>",   "<|return|>",       "<|call|>",           "<|calls|>",
    "<|flush|>",     "<turn|>",         "<|tool_response>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"};

// The end of a filled middle, and the markers that start another file or pad one.
constexpr std::string_view other_ends[] = {"<EOT>",      "_<EOT>", "▁<EOT>",       "[EOT]",         "[EOS]",
                                           "<|eot|>",    "[e~[",   "<|file_sep|>", "<|fim_pad|>",   "<fim-pad>",
                                           "<fim_pad>",  "<PAD>",  "[PAD]",        "<|repo_name|>", "<|fim_repo|>",
                                           "<fim-repo>", "<REPO>", "<reponame>"};

// These count only as control tokens: in Gemma and Qwen, "</s>" is HTML.
constexpr std::string_view control_ends[] = {"</s>", "<eos>"};

}  // namespace

bool is_turn_end(std::string_view spelling) {
  return spelling.starts_with('<') && std::ranges::find(turn_ends, spelling) != std::end(turn_ends);
}

std::set<Token> spelled_end_tokens(const Tokenizer& tokenizer) {
  std::set<Token> ends;
  const auto add = [&](std::string_view spelling, bool only_control) {
    const std::optional<Token> token = tokenizer.find(spelling);
    if (token && (!only_control || tokenizer.is_control(*token))) ends.insert(*token);
  };
  // In gpt-oss and Solar, <|end|> ends one message of several in a turn.
  const bool has_messages = tokenizer.find("<|return|>") || tokenizer.find("<|flush|>");
  for (const std::string_view spelling : turn_ends) {
    if (!has_messages || spelling != "<|end|>") add(spelling, false);
  }
  for (const std::string_view spelling : other_ends) add(spelling, false);
  for (const std::string_view spelling : control_ends) add(spelling, true);
  return ends;
}

}  // namespace hotrow

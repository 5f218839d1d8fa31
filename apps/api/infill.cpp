#include "apps/api/infill.h"

#include "runtime/tokenizer/prompt_limit.h"

namespace hotrow::app {
namespace {

// Before the prefix, the suffix and the middle.
constexpr std::array<std::string_view, 3> gap_markers[] = {{"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},
                                                           {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},
                                                           {"<fim-prefix>", "<fim-suffix>", "<fim-middle>"},
                                                           {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
                                                           {"<PRE>", "<SUF>", "<MID>"},
                                                           {"▁<PRE>", "▁<SUF>", "▁<MID>"},
                                                           {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"},
                                                           {"<|prefix|>", "<|suffix|>", "<|middle|>"}};

}  // namespace

std::vector<Token> infill_prompt(const ServedModel& served, const Gap& gap, const char* parameter) {
  const Tokenizer& tokenizer = served.rules.tokenizer;
  const auto is_known = [&](std::string_view marker) { return tokenizer.find(marker).has_value(); };
  const auto* markers =
      std::ranges::find_if(gap_markers, [&](const auto& three) { return std::ranges::all_of(three, is_known); });
  if (markers == std::end(gap_markers)) {
    throw http::Refusal(
        400, fmt::format("`{}` needs a model that fills in the middle; use one such as Qwen3-Coder", parameter),
        parameter);
  }
  std::vector<Token> tokens = tokenizer.encode("");
  std::erase_if(tokens, [&](Token token) { return std::ranges::binary_search(served.rules.end_tokens, token); });
  const auto add = [&](std::string_view marker, std::string_view text) {
    if (const std::optional<Token> token = marker.empty() ? std::nullopt : tokenizer.find(marker))
      tokens.push_back(*token);
    std::ranges::copy(tokenizer.encode(text, {.add_special = false, .parse_special = false, .context = served.context}),
                      std::back_inserter(tokens));
    require_countable(tokens.size(), served.context);
  };
  // Qwen's coders were trained on whole repositories in this form.
  constexpr std::string_view repository = "<|repo_name|>", file = "<|file_sep|>";
  const bool has_files = !gap.other_files.empty() && is_known(repository) && is_known(file);
  if (has_files) add(repository, "project\n");
  for (const auto& [name, text] : gap.other_files) add(has_files ? file : "", fmt::format("{}\n{}\n", name, text));
  if (has_files) add(file, "current\n");
  add((*markers)[0], gap.prefix);
  add((*markers)[1], gap.suffix);
  add((*markers)[2], "");
  return tokens;
}

}  // namespace hotrow::app

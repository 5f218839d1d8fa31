#include <fmt/core.h>

#include "apps/cli/commands.h"
#include "apps/cli/standard_input.h"
#include "apps/profile/document.h"
#include "apps/profile/profile_page.h"
#include "runtime/base/json.h"
#include "runtime/base/plain_text.h"

namespace hotrow::app {
namespace {

constexpr size_t most_quality_tokens = 2048;  // their logits are held twice

const Card& parse_card(const std::string& name) {
  if (const Card* card = find_card(name)) return *card;
  std::string known;
  for (const Card& card : cards) known += card_key(card.name) + ", ";
  throw UsageError(fmt::format("--gpu {} is not a card that hotrow knows", name),
                   fmt::format("use {}or describe it with --vram-budget and --gpu-bandwidth", known));
}

std::string bytes(const Json& value) { return format_bytes(static_cast<uint64_t>(value.get<double>())); }

std::string percent(const Json& object, const char* key, int digits = 0) {
  return object.contains(key) ? fmt::format("{:.{}f}%", 100 * object[key].get<double>(), digits) : "-";
}

std::string speed(const Json& outcome, const char* key = "predicted_tok_s") {
  if (!outcome.value("fits", true)) return "-";
  const double rate = outcome[key];
  return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : rate < 100 ? 1 : 0);
}

std::string matrix_table(const Json& matrices) {
  const bool packed = matrices["all"].contains("fine_read"), neurons = matrices.contains("neurons");
  constexpr auto row = "{:15}{:>10}{:>13}{:>9}{:>13}";
  std::string text = fmt::format(row, "matrix", "stored", "read a token", "skipped", "hottest 25%");
  text += packed ? "  fine rows  energy read\n" : "\n";
  for (const char* name : {"delta_in", "delta_out", "mamba_in", "mamba_out", "convolution_in", "convolution_out",
                           "latent_in", "qkv", "attention_out", "gate_up", "down", "shared_gate_up", "shared_down",
                           "embedding_gate", "embedding_down", "neurons", "all"}) {
    if (!matrices.contains(name)) continue;
    const Json& matrix = matrices[name];
    const Json& coverage = matrix["coverage"];
    text += fmt::format(row, name, bytes(matrix["stored_bytes"]), bytes(matrix["bytes_per_token"]),
                        percent(matrix, "skipped"),
                        fmt::format("{:.0f}%", 100 * coverage[coverage.size() / 4].get<double>()));
    if (packed) text += fmt::format("{:>11}{:>13}", percent(matrix, "fine_read"), percent(matrix, "energy_read", 2));
    text += '\n';
  }
  if (neurons && matrices["neurons"].contains("recall")) {
    text += fmt::format("the neuron predictors have a recall of {} and a precision of {}\n",
                        percent(matrices["neurons"], "recall", 1), percent(matrices["neurons"], "precision", 1));
  }
  return text;
}

std::string plan_table(const Json& study) {
  constexpr auto row = "{:22}{:>11}{:>11}{:>11}{:>11}{:>8}{:>10}{:>8}{:>8}";
  const size_t clients = study["parallel"];
  const auto last_column = [&](const std::string& cell) { return clients > 1 ? fmt::format("{:>12}\n", cell) : "\n"; };
  std::string text = fmt::format(row, "predicted", "VRAM", "host", "CPU reads", "GPU reads", "tok/s",
                                 fmt::format("at {}", study["context"].get<size_t>()), "drafts", "prompt") +
                     last_column(fmt::format("{} clients", clients));
  const auto add = [&](std::string_view name, const Json& outcome) {
    text += fmt::format(row, name, bytes(outcome["vram_bytes"]), bytes(outcome["host_bytes"]),
                        bytes(outcome["cpu_bytes_per_token"]), bytes(outcome["gpu_bytes_per_token"]), speed(outcome),
                        speed(outcome, "predicted_deep_tok_s"), speed(outcome, "predicted_drafted_tok_s"),
                        speed(outcome, "predicted_prefill_tok_s")) +
            last_column(speed(outcome, "predicted_parallel_tok_s"));
  };
  add("CPU only", study["cpu_only"]);
  if (study["gpu"]["budget_bytes"] > 0) {
    add("whole layers", study["whole_layers"]);
    if (!study["experts_by_layer"].is_null()) add("as --n-cpu-moe", study["experts_by_layer"]);
    if (!study["without_profile"].is_null()) add("split, no profile", study["without_profile"]);
    add(study["measured"].is_null() ? "split" : "split, with profile", study);
    return text;
  }
  for (const Json& card : study["cards"]) {
    const std::string name = card["name"];
    if (name == "RTX 3060" || name == "RTX 5060 Ti" || name == "RTX 4090") add(name, card["split"]);
  }
  return text;
}

std::string quality_table(const Json& quality) {
  const bool packed = quality["points"][0].contains("lambda");
  constexpr auto row = "{:22}{:>11}{:>11}{:>11}{:>19}\n";
  std::string text = fmt::format("KL from {}, on {} tokens\n", quality["reference"].get<std::string>(),
                                 quality["tokens"].get<size_t>());
  text += fmt::format(row, packed ? "λ" : "threshold shift", "KL", "same best", "bits read", "predicted tok/s");
  for (const Json& point : quality["points"]) {
    text += fmt::format(row,
                        fmt::format("{:.2g}{}", point[packed ? "lambda" : "threshold_shift"].get<double>(),
                                    point["in_use"] ? " (in use)" : ""),
                        fmt::format("{:.4f}", point["kl"].get<double>()), percent(point, "top1"),
                        fmt::format("{:.2f}", point["bits_read_per_weight"].get<double>()), speed(point));
  }
  return text;
}

std::string summary(const Json& study) {
  const Json &measured = study["measured"], &cpu = study["cpu"], &gpu = study["gpu"];
  const double bits = study["bits_read_per_weight"];
  std::vector<ReportLine> lines = {
      {"model", fmt::format("{} ({}, {})", printable(study["model"]["name"].get<std::string>()),
                            study["model"]["weights"].get<std::string>(), bytes(study["model"]["bytes"]))},
      {"measured", measured.is_null()
                       ? fmt::format("nothing; taken to read {:.2f} bits for each weight", bits)
                       : fmt::format("{} tokens of {}: {} read a token, {:.2f} bits for each weight",
                                     measured["tokens"].get<uint64_t>(), measured["text"].get<std::string>(),
                                     bytes(measured["bytes_per_token"]), bits)},
      {"cpu", fmt::format("{}products read {:.1f} GB/s",
                          cpu["measured"] ? fmt::format("{}, {} threads: ", cpu["name"].get<std::string>(),
                                                        cpu["threads"].get<size_t>())
                                          : "as given: ",
                          cpu["product_gb_s"].get<double>())}};
  if (gpu["budget_bytes"] > 0) {
    lines.push_back({"gpu", fmt::format("{}: a budget of {}, {:.0f} GB/s", gpu["name"].get<std::string>(),
                                        bytes(gpu["budget_bytes"]), gpu["gb_s"].get<double>())});
  } else if (!study["cards"].empty()) {
    lines.push_back({"gpu", "none; plan for one with --gpu or --vram-budget"});
  }
  std::string text = study["verdict"].get<std::string>() + "\n\n" + format_report(lines) + "\n\n" +
                     matrix_table(study["matrices"]) + '\n' + plan_table(study);
  if (!study["quality"].is_null()) text += '\n' + quality_table(study["quality"]);
  text += "\nassumed:\n";
  for (const Json& assumption : study["assumptions"]) text += fmt::format("- {}\n", assumption.get<std::string>());
  return text;
}

}  // namespace

void profile_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  StudyRequest request;
  request.engine.default_context = 4096;
  std::optional<std::string> file, chat_template, output, html;
  std::vector<std::string> merged;
  bool json = false, rows = false;
  flags.add("file,f", "FILE", file,
            "the text or JSON Lines chat log to measure on (default: what is piped in, or built-in text)");
  flags.add_number("tokens,n", request.text.max_tokens, 1, max_profile_tokens,
                   "measure only the first N (default: all)");
  flags.add("chat-template", "FILE", chat_template, "a Jinja template for the chat log, in place of the model's");
  flags.add("output,o", "FILE", output, "save the counts, for --profile and --merge");
  flags.add_list("merge", "FILE...", merged, "add saved counts; without a text, nothing new is measured");
  flags.add("plan-only", request.plan_only, "run no text: plan from a header or a config.json alone");
  flags.add(
      "gpu", "NAME", [&](const std::string& name) { request.card = &parse_card(name); },
      "plan for this card, such as rtx3060, which need not be present");
  flags.add_number("gpu-bandwidth", request.gpu_gb_per_second, 1, 1e5, "the card's peak, in GB/s");
  flags.add_number("cpu-bandwidth", request.cpu_gb_per_second, 0.1, 1e5,
                   "what the CPU's kernels read, in GB/s (default: timed on this machine)");
  flags.add_size("ram", request.ram, "the RAM of the machine to plan for, in GiB or with a unit (default: this one's)");
  flags.add_number("parallel", request.clients, 1, 64, "plan for so many answers at once, each with a context of -c");
  flags.add_number("depth,d", request.position, 0, 1 << 24,
                   "predict speed with this many tokens in the context (default 64, the middle of `hotrow bench`)");
  flags.add_number("kl-tokens", request.quality_tokens, 0, most_quality_tokens,
                   "tokens on which to measure speed against KL (default 256; 0 skips it)");
  flags.add_planning(request.engine);
  flags.add("html", "FILE", html, "write one self-contained page");
  flags.add("json", json, "print the result as JSON");
  flags.add("rows", rows, "with --json, add the count of every row and neuron");
  flags.forbid_together("plan-only", "chat-template");
  flags.forbid_together("plan-only", "tokens");
  if (!flags.parse(arguments)) return;
  if (request.plan_only &&
      (file || output || rows || !merged.empty() || !request.engine.profile.empty() || request.engine.model.exact)) {
    throw UsageError("--plan-only measures nothing, so it takes no -f, -o, --merge, --profile, --rows or --exact",
                     "leave out one or the other");
  }
  if (rows && !json) throw UsageError("--rows adds to the JSON", "give --json too");
  request.text.chat_template = chat_template.value_or("");
  const bool input_is_taken =
      names_standard_input({request.text.chat_template, request.engine.profile}) || names_standard_input(merged);
  if (!file && !request.plan_only && !input_is_taken && has_piped_text(true, reporter)) {
    file = "/dev/stdin";
  }
  if (file) request.text.file = *file;
  request.output = output.value_or("");
  request.merged.assign(merged.begin(), merged.end());
  request.with_sweep = html.has_value();
  std::vector<Path> inputs = {file.value_or(""), request.text.chat_template, request.engine.model.model};
  if (output) refuse_to_overwrite("-o", *output, inputs);
  inputs.insert(inputs.end(), merged.begin(), merged.end());
  inputs.insert(inputs.end(), {request.output, request.engine.profile});
  std::optional<PendingFile> page;
  if (html) {
    refuse_to_overwrite("--html", *html, inputs);
    page.emplace(*html);
  }

  const Study study = run_study(request, reporter);
  if (page) {
    page->append(bytes_of(profile_page(dump_json(describe_study_for_page(study)))));
    page->publish();
  }
  const Json document = describe_study(study, rows);
  json ? print_json(document) : print(summary(document));
}

}  // namespace hotrow::app

#include "apps/flags.h"

#include <fmt/core.h>

#include <boost/program_options.hpp>
#include <cmath>
#include <sstream>

#include "apps/terminal.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::app {

namespace po = boost::program_options;

Flags::Flags(std::string command, std::string summary) : command_(std::move(command)), summary_(std::move(summary)) {}

void Flags::add(const char* names, const char* placeholder, std::function<void(const std::string&)> store,
                std::string help) {
  flags_.push_back({names, placeholder, std::move(store), std::move(help)});
}

void Flags::add(const char* names, bool& value, const char* help) {
  add(
      names, nullptr, [&value](const std::string&) { value = true; }, help);
}

void Flags::add(const char* names, const char* placeholder, std::optional<std::string>& value, const char* help) {
  add(
      names, placeholder, [&value](const std::string& text) { value = text; }, help);
}

long double Flags::parse_number(std::string_view names, const std::string& text, double low, double high, bool whole) {
  char* end = nullptr;
  const long double value = std::strtold(text.c_str(), &end);  // its 64-bit mantissa holds any seed
  if (!text.empty() && *end == '\0' && value >= low && value <= high && (!whole || value == std::floor(value))) {
    return value;
  }
  throw UsageError(fmt::format("--{} cannot be \"{}\"", names.substr(0, names.find(',')), text),
                   fmt::format("give a {}number from {} to {}", whole ? "whole " : "", low, high));
}

void Flags::add_model(ModelRequest& request) {
  add(
      "model,m", "MODEL", [&request](const std::string& text) { request.model = text; },
      "a Hugging Face folder, a .hotrow file, or a Hub name (OWNER/NAME)");
  flags_.back().required = true;
  add("refresh", request.refresh, "ask the Hub for a newer revision of a model that is already downloaded");
}

void Flags::add_engine(EngineRequest& request) {
  add_model(request.model);
  PackOptions& pack = request.model.pack;
  add("exact", request.model.exact, "run the source weights, with nothing skipped");
  add(
      "max-kl", "X", [&pack](const std::string& text) { pack.max_kl = parse_number("max-kl", text, 1e-6, 10, false); },
      fmt::format("the quality budget to pack to (default {})", default_max_kl));
  add(
      "bits", "X", [&pack](const std::string& text) { pack.bits = parse_number("bits", text, 1, 32, false); },
      "pack to a file of this many bits for each weight");
  add_number("ctx-size,c", request.context, 0, 1 << 24,
             fmt::format("tokens of context (default {}, or the model's limit if lower)", request.default_context));
  add_number("threads,t", request.machine.threads, 1, 1024, "default: one for each performance core");
  add(
      "isa", "NAME", [&request](const std::string& text) { request.machine.isa = text; },
      "auto (default), scalar, avx2 or avx512");
}

bool Flags::parse(Arguments arguments) const {
  po::options_description description("flags", 110);
  description.add_options()("help,h", "show this help");
  for (const Flag& flag : flags_) {
    po::typed_value<std::string>* value = po::value<std::string>()->notifier(flag.store);
    flag.placeholder != nullptr ? value->value_name(flag.placeholder) : value->zero_tokens()->implicit_value("");
    description.add_options()(flag.names, flag.required ? value->required() : value, flag.help.c_str());
  }
  try {
    // No guessing at abbreviations: a later flag would break them.
    const int style = po::command_line_style::unix_style & ~po::command_line_style::allow_guessing;
    po::variables_map values;
    po::store(po::command_line_parser(std::vector<std::string>(arguments.begin(), arguments.end()))
                  .options(description)
                  .positional({})
                  .style(style)
                  .run(),
              values);
    if (values.count("help") > 0) {
      std::ostringstream help;
      help << "usage: hotrow " << command_ << " [flags]\n\n" << summary_ << "\n\n" << description;
      print(help.str());
      return false;
    }
    po::notify(values);
  } catch (const po::error& error) {
    throw UsageError(error.what(), fmt::format("see `hotrow {} --help`", command_));
  }
  return true;
}

std::string read_text(const std::string& path) {
  std::string text = read_file(path, 512 * MiB);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw Error(fmt::format("{} is UTF-16 text", path), "save it as UTF-8");
  }
  return text;
}

std::string read_prompt(const std::string& path) {
  const std::string text = read_text(path);
  std::string prompt;
  for (size_t i = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < text.size(); ++i) {
    if (text.compare(i, 2, "\r\n") != 0) prompt += text[i];
  }
  if (prompt.ends_with('\n')) prompt.pop_back();
  return prompt;
}

}  // namespace hotrow::app

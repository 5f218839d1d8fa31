#include "apps/cli/user_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "apps/cli/standard_input.h"
#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/loading/model_folder.h"

namespace hotrow::app {
namespace {

constexpr uint64_t max_text_file_bytes = 512 * MiB;

bool is_model_file_name(const std::string& name) {
  const std::vector<const char*> documents = folder_document_names(false);
  return name.ends_with(".safetensors") || name.ends_with(".index.json") || is_extra_document_file(name) ||
         std::find(documents.begin(), documents.end(), name) != documents.end();
}

std::string as_exact_text(std::string bytes, std::string_view origin) {
  require_utf8(bytes, origin, {.allow_zero_bytes = true});
  return bytes;
}

std::string as_prompt(std::string_view bytes, std::string_view origin) {
  require_utf8(bytes, origin);
  const std::string_view text = without_bom(bytes);
  std::string prompt;
  prompt.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text.substr(i).starts_with("\r\n")) continue;
    prompt += text[i] == '\r' ? '\n' : text[i];
  }
  if (prompt.ends_with('\n')) prompt.pop_back();
  return prompt;
}

}  // namespace

void refuse_to_overwrite(std::string_view flag, const Path& output, const std::vector<Path>& inputs) {
  const auto same = [](const Path& a, const Path& b) {
    return weakly_canonical(absolute(a)) == weakly_canonical(absolute(b));
  };
  const bool of_a_model = exists(output) && is_model_file_name(output.filename());
  for (const Path& input : inputs) {
    if (input.empty() || !(same(output, input) || (of_a_model && same(absolute(output).parent_path(), input))))
      continue;
    throw UsageError(fmt::format("{} would overwrite {}, which this command also uses", flag, output.string()),
                     "give it another name");
  }
}

std::optional<std::string> read_exact_text(const std::optional<std::string>& file, Reporter& reporter) {
  if (file) return as_exact_text(read_file(*file, max_text_file_bytes), *file);
  if (!has_piped_text(false, reporter)) return std::nullopt;
  return as_exact_text(read_standard_input(max_text_file_bytes), standard_input_name);
}

std::string read_prompt(const std::string& path) { return as_prompt(read_file(path, max_text_file_bytes), path); }

std::string read_piped_prompt() { return as_prompt(read_standard_input(max_text_file_bytes), standard_input_name); }

std::optional<std::string> gather_prompt(const std::optional<std::string>& file, const std::optional<std::string>& text,
                                         const std::string& other_input, Reporter& reporter) {
  std::optional<std::string> whole;
  const auto append = [&](std::string part) { whole = whole ? *whole + "\n\n" + part : std::move(part); };
  if (!names_standard_input({file.value_or(""), other_input}) && has_piped_text(file || text, reporter)) {
    if (std::string piped = read_piped_prompt(); !piped.empty()) append(std::move(piped));
  }
  if (file) append(read_prompt(*file));
  if (text) append(*text);
  return whole;
}

}  // namespace hotrow::app

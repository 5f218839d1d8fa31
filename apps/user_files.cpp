#include "apps/user_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/files/model_folder.h"

namespace hotrow::app {
namespace {

constexpr uint64_t max_text_file_bytes = 512 * MiB;

bool is_model_file_name(const std::string& name) {
  const std::vector<const char*> documents = folder_document_names(false);
  return name.ends_with(".safetensors") || name.ends_with(".index.json") ||
         std::find(documents.begin(), documents.end(), name) != documents.end();
}

}  // namespace

void refuse_to_overwrite(std::string_view flag, const Path& output, const std::vector<Path>& inputs) {
  if (output.empty()) throw UsageError(fmt::format("{} names no file", flag), "give the name of a file");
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

std::string read_text(const std::string& path) {
  std::string text = read_file(path, max_text_file_bytes);
  require_utf8(text, path, {.allow_zero_bytes = true});
  return text;
}

std::string read_prompt(const std::string& path) {
  const std::string saved = read_file(path, max_text_file_bytes);
  require_utf8(saved, path);
  const std::string_view text = without_bom(saved);
  std::string prompt;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.compare(i, 2, "\r\n") != 0) prompt += text[i];
  }
  if (prompt.ends_with('\n')) prompt.pop_back();
  return prompt;
}

}  // namespace hotrow::app

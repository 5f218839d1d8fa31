#include "runtime/chat/template_source.h"

#include <fmt/core.h>

#include "runtime/base/error.h"
#include "runtime/base/ordered_json.h"
#include "runtime/formats/gguf_header.h"
#include "runtime/model/documents.h"

namespace hotrow {
namespace {

using Templates = std::map<std::string, std::string>;

constexpr size_t max_values = 2'000'000;  // each added token takes seven
constexpr auto chatml_template =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

OrderedJson read_document(const Documents& documents, const char* name, const Path& folder) {
  const auto found = documents.find(name);
  if (found == documents.end()) return {};
  try {
    return parse_ordered_json(found->second, (folder / name).native(), max_values);
  } catch (const UsageError& error) {
    throw Error(error.what(), "download the model again");
  }
}

void read_special_tokens(const OrderedJson& document, std::map<std::string, std::string>& tokens) {
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    const OrderedJson* token = find_member(document, name);
    if (token != nullptr && token->is_object()) token = find_member(*token, "content");
    if (token != nullptr && token->is_string()) tokens.emplace(name, string_in(*token));
  }
}

// A template, a list of {"name": ..., "template": ...}, or an object of templates by name.
Templates read_templates(const OrderedJson* entry) {
  if (entry == nullptr) return {};
  if (entry->is_string()) return {{"default", entry->get<std::string>()}};
  Templates templates;
  for (const auto& member : entry->items()) {
    const OrderedJson& item = member.value();
    if (entry->is_object() && item.is_string()) templates[member.key()] = string_in(item);
    const OrderedJson *name = find_member(item, "name", JsonType::string),
                      *text = find_member(item, "template", JsonType::string);
    if (name != nullptr && text != nullptr) templates[name->get<std::string>()] = string_in(*text);
  }
  return templates;
}

// As in transformers, files of their own come before tokenizer_config.json. A processor's older file comes last.
Templates folder_templates(const Documents& documents, const OrderedJson& config, const Path& folder) {
  const OrderedJson named = read_document(documents, named_templates_document, folder);
  Templates templates = read_templates(&named);
  if (const auto file = documents.find("chat_template.jinja"); file != documents.end()) {
    templates.emplace("default", file->second);
    return templates;
  }
  templates.merge(read_templates(find_member(config, "chat_template")));
  if (templates.contains("default")) return templates;
  const OrderedJson older = read_document(documents, processor_template_document, folder);
  templates.merge(read_templates(find_member(older, "chat_template")));
  return templates;
}

Templates gguf_templates(const GgufHeader& header) {
  Templates templates;
  std::vector<std::string_view> names = header.texts("tokenizer.chat_templates");
  names.emplace_back("tool_use");  // llama.cpp does not need it to be listed
  for (const std::string_view name : names) {
    if (const auto text = header.text(fmt::format("tokenizer.chat_template.{}", name))) templates.emplace(name, *text);
  }
  // In place of a template, a file may name one that is built into llama.cpp.
  const std::string_view usual = header.text("tokenizer.chat_template").value_or("");
  if (usual == "chatml" && !templates.contains("tool_use")) templates["default"] = chatml_template;
  if (usual.find('{') != usual.npos) templates["default"] = usual;
  return templates;
}

}  // namespace

TemplateSource find_templates(const Documents& documents, const Path& folder) {
  TemplateSource source;
  const OrderedJson config = read_document(documents, "tokenizer_config.json", folder);
  read_special_tokens(config, source.special_tokens);
  read_special_tokens(read_document(documents, "special_tokens_map.json", folder), source.special_tokens);
  const auto header = documents.find(gguf_document);
  source.templates = header != documents.end() ? gguf_templates({bytes_of(header->second), folder})
                                               : folder_templates(documents, config, folder);
  std::erase_if(source.templates, [](const auto& entry) { return entry.second.empty(); });
  return source;
}

}  // namespace hotrow

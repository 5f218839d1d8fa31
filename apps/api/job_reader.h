#pragma once

#include "apps/api/call.h"
#include "runtime/chat/chat_request.h"

namespace hotrow::app {

constexpr size_t max_answers = 32;

// Builds a job from the fields that the APIs have in common. All throw a Refusal that names the parameter.
class JobReader {
 public:
  JobReader(const ServedModel& served, Fields& fields) : served_(served), fields_(fields) {}

  // With the biases, the token limit and `stream`.
  void read_sampling(float usual_repeat_penalty = 0);
  void read_stops(const char* name);
  // What `response_format`, `json_schema` or `grammar` allows the content to be.
  void read_constraint(ChatRequest& request);
  // The same for text that is continued. Null if it is free.
  std::shared_ptr<const Grammar> read_plain_grammar();
  // An object with the `schema` itself, and perhaps `strict`.
  static void read_named_schema(Fields named, ChatRequest& request);

  // With the server's defaults and `chat_template_kwargs`.
  ChatRequest start_chat();
  void add_chat(const char* name, const ChatRequest& request);
  size_t count_tokens(ChatRequest request) const;
  Token read_token(const char* name, const OrderedJson& id) const;
  // A text, or a list of texts and token ids. Only one that starts with text gets the tokenizer's BOS.
  std::vector<Token> read_tokens(const char* name, const OrderedJson& parts) const;
  // Of a field that holds one such prompt, or a list of them.
  std::span<const OrderedJson> read_prompts(const char* name);
  void add_prompt(const char* name, ChatPrompt prompt);

  serving::Job job;
  bool stream = false;

 private:
  template <class T>
  void read_number(const char* name, T& value, double low, double high) {
    value = fields_.number<T>(name, low, high).value_or(value);
  }
  void read_window(const char* name, size_t& window);
  void read_dry();
  void read_sampler_list();
  void read_seed();
  void read_biases();
  Token read_token_key(const std::string& key) const;

  const ServedModel& served_;
  Fields& fields_;
};

// What OpenAI's two APIs share. False if `tool_choice` is neither absent nor a word.
bool read_plain_tool_choice(Fields& fields, ChatRequest& request);
// For OpenAI's `allowed_tools`: keeps those of the request's tools that it lists.
void restrict_tools(Fields allowed, ChatRequest& request);
// From its parts in an API that does not nest them as templates expect.
Tool make_tool(const std::string& name, const std::string& description, const OrderedJson* parameters, bool strict);
void add_line(std::string& text, const std::string& line);
void add_line(std::optional<std::string>& text, const std::string& line);
// Stands for a picture in a tool's result. Refusing that would end an agent's whole conversation.
std::string unreadable_part(const std::string& type);
std::string spell(const Tokenizer& tokenizer, std::span<const Token> tokens);

}  // namespace hotrow::app

#include "scheduler/profile/text_source.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "predictor/calibration/builtin_text.h"
#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/chat/chat_template.h"
#include "runtime/chat/openai_format.h"
#include "runtime/tokenizer/utf8.h"

namespace hotrow {
namespace {

constexpr size_t text_window = 512;  // tokens; longer ones would cost time in attention, and read the same rows
constexpr size_t piece_bytes = 16 * KiB;
constexpr size_t max_line_bytes = 16 * MiB;
constexpr size_t max_loose_bytes = 256 * KiB;  // of a conversation that has a line for each message
constexpr std::string_view blank = " \t\n";
constexpr auto line_forms =
    R"(give each line as {"messages": [...]}, a list of messages, one {"role": ..., "content": ...}, or {"text": ...})";

// A file or a pipe as an editor shows it, a part at a time: with no BOM, and "\n" for any line ending.
class TextFile {
 public:
  explicit TextFile(const Path& path) : file_(path, O_RDONLY) {
    const std::string_view start = peek(utf8_bom.size());
    taken_ = start.size() - without_bom(start).size();
  }

  size_t line() const { return line_; }
  bool at_end() { return peek(1).empty(); }

  // At least `size` bytes, unless the file ends first. Views last until the next call.
  std::string_view peek(size_t size) {
    while (pending_.size() - taken_ < size && !ended_) read_more();
    return std::string_view(pending_).substr(taken_);
  }

  // The line that starts at `offset`, with its newline. It is cut short if it is over the limit.
  std::string_view peek_line(size_t offset = 0) {
    for (size_t size = piece_bytes;; size *= 2) {
      const std::string_view text = peek(offset + std::min(size, max_line_bytes + 1)).substr(offset);
      if (const size_t end = text.find('\n'); end != text.npos) return text.substr(0, end + 1);
      if (ended_ || size > max_line_bytes) return text;
    }
  }

  std::string_view take(size_t size) {
    const std::string_view text = peek(size).substr(0, size);
    line_ += std::count(text.begin(), text.end(), '\n');
    taken_ += text.size();
    return text;
  }

 private:
  void read_more() {
    pending_.erase(0, std::exchange(taken_, 0));
    std::array<char, piece_bytes> block{};
    const ssize_t count = read(file_.descriptor(), block.data(), block.size());
    if (count < 0 && errno == EINTR) return;
    if (count < 0) throw_file_error("read", file_.path(), errno);
    ended_ = count == 0;
    for (const char byte : whole_characters({block.data(), static_cast<size_t>(count)})) {
      const bool follows_return = std::exchange(after_return_, byte == '\r');
      if (byte != '\n' || !follows_return) pending_ += byte == '\r' ? '\n' : byte;
    }
  }

  // The last character may go on in the next block, so it waits for that.
  std::string whole_characters(std::string_view block) {
    unchecked_ += block;
    size_t size = unchecked_.size() - (ended_ ? 0 : 1);
    for (int step = 0; step < 3 && size > 0 && is_continuation_byte(unchecked_[size]); ++step) --size;
    std::string whole = unchecked_.substr(0, size);
    require_utf8(whole, file_.path().native(), checked_);
    checked_.line += std::count(whole.begin(), whole.end(), '\n');
    checked_.offset += size;
    unchecked_.erase(0, size);
    return whole;
  }

  File file_;
  std::string unchecked_;
  TextCheck checked_;
  std::string pending_;
  size_t taken_ = 0;
  size_t line_ = 1;
  bool after_return_ = false;
  bool ended_ = false;
};

// Cuts runs of tokens into sequences, up to the request's limit.
class Cutter {
 public:
  Cutter(const Tokenizer& tokenizer, size_t context, size_t limit, SequenceConsumer consumer)
      : tokenizer_(tokenizer), context_(context), limit_(limit), consumer_(consumer) {
    const std::vector<Token> markers = tokenizer.encode(""), sample = tokenizer.encode("a");
    if (!markers.empty() && markers.front() == sample.front()) bos_ = markers.front();
  }

  size_t tokens() const { return tokens_; }
  bool is_full() const { return tokens_ == limit_; }

  void add_text(std::string_view text) {
    add(tokenizer_.encode(text, {.add_special = false}), std::min(context_, text_window), true);
  }
  void add_conversation(std::span<const Token> tokens) {
    add(tokens, context_, false);
    end_sequence();
  }
  void end_sequence() {
    if (!sequence_.empty()) consumer_(sequence_);
    sequence_.clear();
  }

 private:
  // A rendered conversation brings its own BOS, if it wants one.
  void add(std::span<const Token> tokens, size_t window, bool wants_bos) {
    const auto push = [&](Token token) {
      if (is_full()) return;
      sequence_.push_back(token);
      ++tokens_;
      if (sequence_.size() == window) end_sequence();
    };
    for (const Token token : tokens) {
      if (sequence_.empty() && bos_ && wants_bos && window > 1) push(*bos_);
      push(token);
      wants_bos = true;
    }
  }

  const Tokenizer& tokenizer_;
  size_t context_;
  size_t limit_;
  SequenceConsumer consumer_;
  std::optional<Token> bos_;
  std::vector<Token> sequence_;
  size_t tokens_ = 0;
};

// Cuts before a space where it can, so that no word is split.
void read_plain(TextFile& file, Cutter& cutter) {
  while (!file.at_end() && !cutter.is_full()) {
    const std::string_view ahead = file.peek(piece_bytes + 2);
    size_t size = std::min(ahead.size(), piece_bytes);
    if (ahead.size() <= piece_bytes + 1) {
      const std::string_view last = file.take(ahead.size());
      return cutter.add_text(last.substr(0, last.find_last_not_of(blank) + 1));
    }
    const size_t space = ahead.find_last_of(blank, size);
    if (space != ahead.npos && space > size / 2) size = space;
    for (int step = 0; step < 3 && is_continuation_byte(ahead[size]); ++step) --size;
    cutter.add_text(file.take(size));
  }
}

bool is_message(const OrderedJson& value) { return find_member(value, "role", JsonType::string) != nullptr; }

// Null if the record is not a whole conversation.
const OrderedJson* messages_in(const OrderedJson& record) {
  if (!record.is_array()) return find_member(record, "messages", JsonType::array);
  return !record.empty() && is_message(record.front()) ? &record : nullptr;
}

// By its name, or else by its first line, since a pipe or a .log has no telling name.
bool is_json_lines(TextFile& file, const Path& path) {
  for (const char* extension : {".jsonl", ".ndjson"}) {
    if (strcasecmp(path.extension().c_str(), extension) == 0) return true;
  }
  const std::string_view ahead = file.peek(piece_bytes);
  const size_t start = ahead.find_first_not_of(blank);
  if (start == ahead.npos || (ahead[start] != '{' && ahead[start] != '[')) return false;
  try {
    const OrderedJson record = parse_ordered_json(file.peek_line(start), "");
    return messages_in(record) != nullptr || is_message(record) ||
           find_member(record, "text", JsonType::string) != nullptr;
  } catch (const UsageError&) {
    return false;
  }
}

class JsonLines {
 public:
  JsonLines(const TextRequest& request, const Model& model, const Tokenizer& tokenizer, Cutter& cutter)
      : request_(request), model_(model), tokenizer_(tokenizer), cutter_(cutter) {}

  std::string_view read(TextFile& file) {
    while (!file.at_end() && !cutter_.is_full()) {
      const size_t number = file.line(), size = file.peek_line().size();
      if (size > max_line_bytes) {
        refuse(number, fmt::format("it is longer than the limit of {}", format_bytes(max_line_bytes)), line_forms);
      }
      const std::string_view line = without_bom(file.take(size));  // files that were joined
      if (line.find_first_not_of(blank) != line.npos) add_record(parse(line, number), number, line.size());
    }
    end_loose_messages();
    return template_ ? "a chat log" : "JSON Lines text";
  }

 private:
  [[noreturn]] void refuse(size_t line, std::string_view problem, const std::string& fix) const {
    throw Error(fmt::format("{}, line {}: {}", request_.file->string(), line, problem), fix);
  }

  OrderedJson parse(std::string_view line, size_t number) const {
    try {
      return parse_ordered_json(line, "the line");
    } catch (const UsageError& error) {
      refuse(number, error.what(), line_forms);
    }
  }

  void add_record(const OrderedJson& record, size_t line, size_t bytes) {
    const OrderedJson *messages = messages_in(record), *text = find_member(record, "text", JsonType::string);
    if (messages == nullptr && is_message(record)) return add_loose_message(record, line, bytes);
    end_loose_messages();
    if (messages != nullptr) return add_conversation(*messages, find_member(record, "tools", JsonType::array), line);
    if (text == nullptr) refuse(line, "it has no messages, role or text", line_forms);
    cutter_.add_text(string_in(*text));
    cutter_.end_sequence();
  }

  // A system message starts a new conversation, unless it follows another.
  void add_loose_message(const OrderedJson& message, size_t line, size_t bytes) {
    const std::string_view role = string_in(*find_member(message, "role"));
    const bool follows_system = std::exchange(after_system_, role == "system");
    if ((role == "system" && !follows_system) || (role == "user" && loose_bytes_ > max_loose_bytes) ||
        loose_bytes_ > max_line_bytes) {
      end_loose_messages();
    }
    if (loose_.empty()) loose_line_ = line;
    loose_.push_back(message);
    loose_bytes_ += bytes;
  }

  void end_loose_messages() {
    if (!loose_.empty()) add_conversation(std::exchange(loose_, nullptr), nullptr, loose_line_);
    loose_bytes_ = 0;
  }

  void add_conversation(const OrderedJson& messages, const OrderedJson* tools, size_t line) {
    if (!template_) template_.emplace(model_, tokenizer_, request_.chat_template);
    std::vector<Token> tokens;
    try {
      // Some templates write the date, which would make the counts differ from day to day.
      ChatRequest chat{.messages = read_openai_messages(messages), .now = 0, .allows_prefill = false};
      if (tools != nullptr) chat.tools = read_openai_tools(*tools);
      tokens = template_->prepare(chat).tokens;
    } catch (const UsageError& error) {
      refuse(line, error.what(), error.fix());
    }
    cutter_.add_conversation(tokens);
  }

  const TextRequest& request_;
  const Model& model_;
  const Tokenizer& tokenizer_;
  Cutter& cutter_;
  std::optional<ChatTemplate> template_;
  OrderedJson loose_;  // a list, or null
  size_t loose_bytes_ = 0;
  size_t loose_line_ = 0;
  bool after_system_ = false;
};

}  // namespace

std::string_view read_sequences(const TextRequest& request, const Model& model, const Tokenizer& tokenizer,
                                size_t context, SequenceConsumer consumer) {
  Cutter cutter(tokenizer, context, request.max_tokens, consumer);
  std::string_view kind = request.file ? "plain text" : "built-in text";
  if (!request.file) {
    cutter.add_text(fmt::format("{}", fmt::join(scoring_passages(), "\n\n")));
  } else if (TextFile file(*request.file); is_json_lines(file, *request.file)) {
    kind = JsonLines(request, model, tokenizer, cutter).read(file);
  } else if (strcasecmp(request.file->extension().c_str(), ".json") == 0) {
    throw Error(fmt::format("{} is named as JSON, but has no conversation on its first line", request.file->string()),
                "put each conversation on one line, as `jq -c` does; or name it .txt, to profile it as plain text");
  } else {
    read_plain(file, cutter);
  }
  cutter.end_sequence();
  if (cutter.tokens() > 0) return kind;
  throw Error(fmt::format("{} has no tokens", request.file ? request.file->string() : "the built-in text"),
              "give -f a file with some text in it");
}

}  // namespace hotrow

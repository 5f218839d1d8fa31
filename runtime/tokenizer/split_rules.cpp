#include "runtime/tokenizer/split_rules.h"

#include <fmt/core.h>

#include <algorithm>

namespace hotrow {
namespace {

constexpr std::string_view contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr std::string_view word_opener = R"([^\r\n\p{L}\p{N}]?)";
constexpr std::string_view spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

// GPT-4's words. Numbers are cut into groups of `digits`.
std::string caseless_words(int digits, std::string_view word_classes = R"(\p{L})") {
  return fmt::format(R"({0}|{1}[{2}]+|\p{{N}}{{1,{3}}}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", contraction, word_opener,
                     word_classes, digits, spaces);
}

// GPT-4o's, which also end where a capital follows a small letter.
std::string cased_words(int digits, bool with_contractions) {
  const std::string_view upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,{4}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
                     word_opener, upper, lower, with_contractions ? fmt::format("{}?", contraction) : "", digits,
                     spaces);
}

// The letters with case that DeepSeek LLM lists. It leaves out some of Unicode's, such as Armenian's small ones.
constexpr std::string_view deepseek_letters =
    R"(A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF})"
    R"(\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1})"
    R"(\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5})"
    R"(\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A})"
    R"(\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B})"
    R"(\x{1F5D}\x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC})"
    R"(\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107})"
    R"(\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134})"
    R"(\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4})"
    R"(\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787})"
    R"(\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A})"
    R"(\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2})"
    R"(\x{118A0}-\x{118DF}\x{1E900}-\x{1E943})";

std::vector<SplitRule> make_rules() {
  const std::string gpt2(gpt2_words), digit = R"(\p{N})", three_digits = "[0-9]{3}", line_break = R"([\r\n])";
  const std::string u0800_to_han_and_hangul = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";
  return {
      {.names = {"gpt-2", "phi-2", "granite-docling", "gigachat", "a.x-4.0", "mellum", "exaone4", "jais", "trillion"},
       .patterns = {gpt2}},
      {.names = {"olmo", "mpt"}, .patterns = {gpt2}, .composes = true},
      {.names = {"smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"},
       .patterns = {digit, gpt2}},
      {.names = {"falcon"}, .patterns = {R"([\p{P}$+<=>^~|`]+)", gpt2, three_digits}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"},
       .patterns = {caseless_words(3)},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"glm4", "glm5"}, .patterns = {caseless_words(3)}, .ignore_merges = true},
      {.names = {"dbrx", "smaug-bpe", "chatglm-bpe"}, .patterns = {caseless_words(3)}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {caseless_words(1)}, .composes = true},
      {.names = {"qwen35"}, .patterns = {caseless_words(1, R"(\p{L}\p{M})")}, .composes = true},
      {.names = {"stablelm2", "megrez", "kormo", "hunyuan", "solar-open", "grok-2", "bailingmoe", "bailingmoe2",
                 "llada-moe"},
       .patterns = {caseless_words(1)}},
      {.names = {"gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"}, .patterns = {cased_words(3, true)}},
      {.names = {"tekken", "pixtral"}, .patterns = {cased_words(1, false)}, .ignore_merges = true, .adds_bos = true},
      {.names = {"deepseek-llm"},
       .patterns = {line_break, fmt::format(R"(\s?[{}]+)", deepseek_letters),
                    R"(\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+)", R"(\s+$)",
                    u0800_to_han_and_hangul, digit + "+"}},
      {.names = {"deepseek-coder"},
       .patterns = {line_break, R"(\s?\p{L}+)", R"(\s?\p{P}+)", u0800_to_han_and_hangul, digit}},
      {.names = {"deepseek-v3", "hunyuan-dense", "joyai-llm"},
       .patterns = {digit + "{1,3}", R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)",  // Han and kana
                    fmt::format(R"([!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+)"
                                R"(| ?[\p{{P}}\p{{S}}]+[\r\n]*|{})",
                                spaces)}},
      // What llama.cpp does when it knows no better.
      {.names = {"default"}, .patterns = {R"([\p{P}$+<=>^~|]+)", gpt2, digit + "+", three_digits}},
  };
}

}  // namespace

const SplitRule* find_split_rule(std::string_view name) {
  static const std::vector<SplitRule> rules = make_rules();
  for (const SplitRule& rule : rules) {
    if (std::find(rule.names.begin(), rule.names.end(), name) != rule.names.end()) return &rule;
  }
  return nullptr;
}

void add_split_rule(const SplitRule& rule, Pipeline& pipeline) {
  if (rule.composes) pipeline.normalizers.push_back(unicode_normalizer({.composed = true}));
  for (const std::string& pattern : rule.patterns) {
    pipeline.pre_tokenizers.push_back(split_on(Pattern::regex(pattern), Delimiter::isolated));
  }
  pipeline.pre_tokenizers.push_back(byte_level(false, false));
}

}  // namespace hotrow

#include "runtime/tokenizer/tokenizer.h"

#include <doctest/doctest.h>

#include "runtime/base/units.h"
#include "runtime/tokenizer/gguf_tokenizer.h"
#include "runtime/tokenizer/text_stream.h"
#include "runtime/tokenizer/token_count_bound.h"
#include "tests/support/gguf_vocabulary.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

using Tokens = std::vector<Token>;

// "Ġ" is a space; "Ã" and "©" are the two bytes of "é". Id 11 has no token.
const std::string byte_level_json = R"({
  "added_tokens": [
    {"id": 10, "content": "<s>", "special": true}, {"id": 12, "content": "<s>b"},
    {"id": 13, "content": "<m>", "lstrip": true, "rstrip": true}, {"id": 14, "content": "cc", "single_word": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "ignore_merges": false, "merges": ["b c", "a b", ["a", "a"]],
    "vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "bc": 4, "ab": 5, "aa": 6, "abc": 7, "Ã": 8, "©": 9}}})";

const std::string sentencepiece_json = R"({
  "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
  "normalizer": {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true, "merges": ["▁ a"],
    "vocab": {"<unk>": 0, "<s>": 1, "▁": 2, "a": 3, "▁a": 4, "<0xE2>": 5, "<0x82>": 6, "<0xAC>": 7, "<0xED>": 8}}})";

Tokenizer load(std::string_view json) { return Tokenizer::from_json(json, "tiny.json"); }

std::string edited(std::string json, std::string_view from, std::string_view to) {
  return json.replace(json.find(from), from.size(), to);
}

std::string stream_all(const Tokenizer& tokenizer, const Tokens& tokens, bool at_start) {
  TextStream stream(tokenizer, at_start);
  std::string text;
  for (const Token token : tokens) text += stream.push(token);
  return text + stream.finish();
}

GgufVocabulary gguf_sentencepiece(const std::vector<GgufToken>& from_id_4) {
  std::vector<GgufToken> tokens = {{"<unk>", 2}, {"<s>", 3}, {"</s>", 3}, {"▁"}};
  tokens.insert(tokens.end(), from_id_4.begin(), from_id_4.end());
  return {"llama", tokens};
}

TEST_CASE("merges apply by rank, then from the left, and never across words") {
  const Tokenizer tokenizer = load(byte_level_json);
  CHECK(tokenizer.encode("abc") == Tokens{0, 4});
  CHECK(tokenizer.encode("aaa") == Tokens{6, 0});
  CHECK(load(edited(byte_level_json, R"("a b")", R"("a bc")")).encode("abc ab") == Tokens{7, 3, 0, 1});
  CHECK(tokenizer.encode("").empty());
}

TEST_CASE("ignore_merges looks up whole words first") {
  const Tokenizer tokenizer = load(edited(byte_level_json, R"(merges": false)", R"(merges": true)"));
  CHECK(tokenizer.encode("abc abc") == Tokens{7, 3, 0, 4});
}

TEST_CASE("text is normalized before it is split") { CHECK(load(byte_level_json).encode("e\u0301") == Tokens{8, 9}); }

TEST_CASE("a character with no token becomes bytes, or the unknown token, or nothing") {
  CHECK(load(sentencepiece_json).encode("€a??a") == Tokens{1, 2, 5, 6, 7, 3, 0, 3});
  CHECK(load(byte_level_json).encode("azb") == Tokens{5});
}

TEST_CASE("added tokens match longest first and obey their flags") {
  const Tokenizer tokenizer = load(byte_level_json);
  CHECK(tokenizer.encode("<s>a<s>b") == Tokens{10, 0, 12});
  CHECK(tokenizer.encode("<s>c") == Tokens{10, 2});
  CHECK(tokenizer.encode("a \u3000<m>  b") == Tokens{0, 13, 1});
  CHECK(tokenizer.encode("cc acc") == Tokens{14, 3, 0, 2, 2});
}

TEST_CASE("options leave out the BOS and read control tokens as text") {
  CHECK(load(sentencepiece_json).encode("a a") == Tokens{1, 4, 4});
  CHECK(load(sentencepiece_json).encode("a a", {.add_special = false}) == Tokens{4, 4});
  CHECK(load(byte_level_json).encode("<s>a<m>", {.parse_special = false}) == Tokens{0, 13});
}

TEST_CASE("ids may have gaps and lie beyond the model's vocabulary") {
  const Tokenizer tokenizer = load(byte_level_json);
  CHECK(tokenizer.size() == 15);
  CHECK(tokenizer.find("<m>") == 13);
  CHECK(tokenizer.find("Ġ") == 3);
  CHECK(!tokenizer.find("z"));
  CHECK(std::string(tokenizer.piece(8)) == "\xC3");
  CHECK(tokenizer.is_control(10));
  CHECK(!tokenizer.is_control(12));
  for (const Token token : {-1, 11, 15}) {
    CHECK(!tokenizer.has_token(token));
    CHECK(tokenizer.piece(token).empty());
  }
}

TEST_CASE("an unsupported or damaged tokenizer is refused with its name and the cause") {
  const struct {
    std::string from, to, cause;
  } cases[] = {
      {"NFC", "Precompiled", "normalizer \"Precompiled\""},
      {R"("ByteLevel", "add)", R"("Whitespace", "add)", "pre-tokenizer \"Whitespace\""},
      {R"("ByteLevel"})", R"("CTC"})", "decoder \"CTC\""},
      {"BPE", "Unigram", "model \"Unigram\""},
      {R"("ignore_merges": false)", R"("dropout": 0.1)", "dropout"},
      {R"("NFC")", R"("Replace", "content": "", "pattern": {"Regex": "("})", "pattern \"(\""},
      {"a b", "c a", "\"ca\", which is not in the vocabulary"},
      {R"(["a", "a"])", R"(["a"])", "merge 2 is not a pair"},
      {R"("a": 0)", R"("a": -1)", "id of token \"a\""},
      {R"("id": 10)", R"("id": 4000000000)", "token id 4000000000"},
      {"9}}}", "9", "invalid JSON"},
      {R"("NFC")", std::string(100, '['), "nested"},
  };
  for (const auto& bad : cases) {
    const std::string error = error_of([&] { load(edited(byte_level_json, bad.from, bad.to)); });
    CHECK_MESSAGE(contains(error, "tiny.json: "), error);
    CHECK_MESSAGE(contains(error, bad.cause), error);
  }
}

TEST_CASE("steps cannot multiply a text's length without bound") {
  const auto repeated = [](const std::string& list, const std::string& step) {
    std::string sequence = R"({"type": "Sequence", ")" + list + R"(": [)" + step;
    for (int i = 0; i < 60; ++i) sequence += "," + step;
    return sequence + "]}";
  };
  const auto error = [](std::string_view step, const std::string& steps) {
    return error_of([&] { load(edited(byte_level_json, step, steps)).encode("a é"); });
  };
  const std::string doubling = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";
  CHECK(contains(error(R"({"type": "NFC"})", repeated("normalizers", doubling)), "16 times as long"));
  CHECK(contains(error(R"({"type": "ByteLevel"})", repeated("decoders", doubling)), "16 times as long"));
  CHECK(contains(error(R"({"type": "NFC"})", edited(doubling, "aa", std::string(17, 'a'))), "over 16 bytes"));
  const std::string respelling = R"({"type": "ByteLevel", "add_prefix_space": false})";
  CHECK(contains(error(respelling, repeated("pretokenizers", respelling)), "a second pre-tokenizer"));
}

TEST_CASE("a BOS id outside the vocabulary is refused") {
  CHECK(contains(error_of([] { load(edited(sentencepiece_json, "[1]", "[99]")); }), "id 99"));
}

TEST_CASE("SentencePiece joins the best score first, and the leftmost of equals") {
  const auto encode = [](float ab, float bc) {
    return gguf_sentencepiece({{"a"}, {"c"}, {"ab", 1, ab}, {"bc", 1, bc}})
        .tokenizer()
        .encode("abc");  // "b" has no token
  };
  CHECK(encode(-2, -1) == Tokens{1, 3, 4, 7});
  CHECK(encode(-1, -2) == Tokens{1, 3, 6, 5});
  CHECK(encode(-0.0F, 0) == Tokens{1, 3, 6, 5});
}

TEST_CASE("SentencePiece puts a space after each added token, and text cannot spell a control token") {
  GgufVocabulary vocabulary = gguf_sentencepiece({{"<s"}, {">"}, {"<|end|>", 4}, {"<0x0A>", 6}, {"  ", 4}});
  const Tokenizer tokenizer = vocabulary.tokenizer();
  CHECK(tokenizer.encode("<s>\n<|end|>\n") == Tokens{1, 1, 3, 7, 6, 3, 7});
  CHECK(tokenizer.encode("<s>  ", {.parse_special = false}) == Tokens{1, 3, 4, 5, 8});
  CHECK(stream_all(tokenizer, {1, 3, 5, 3, 7, 6, 8}, true) == "> \n  ");
  vocabulary.set("general.architecture", "phi3").set("tokenizer.ggml.add_bos_token", 0);
  CHECK(vocabulary.tokenizer().encode("<s>\n<|end|>\n") == Tokens{1, 3, 7, 6});
}

TEST_CASE("a GGUF's padding has no tokens, and its added tokens are plain text") {
  GgufVocabulary vocabulary("gpt2", {{" "}, {"Ġ"}, {" Ġ"}, {"[PAD3]", 4}, {"spare", 5}, {""}, {"é", 4}, {"[PAD0]", 4}});
  vocabulary.set("tokenizer.ggml.pre", "gpt-2").set_merges({"  Ġ", "Ġ Ġ", "Ġ"});
  struct Notes : Reporter {
    explicit Notes(std::string& lines) : lines_(lines) {}
    void note(std::string_view line) override { lines_ += line; }
    std::string& lines_;
  };
  std::string notes;
  const Tokenizer tokenizer = vocabulary.tokenizer(Notes(notes));
  CHECK(contains(notes, "tiny.gguf: 2 of its 3 merges"));
  for (const Token id : {3, 4, 5}) CHECK(!tokenizer.has_token(id));
  CHECK(stream_all(tokenizer, tokenizer.encode("é [PAD0]"), true) == "é [PAD0]");
}

TEST_CASE("a GGUF's end tokens are its marked ids and the known ends of a turn") {
  CHECK(gguf_sentencepiece({{"<|im_start|>", 3}, {"<|im_end|>", 4}, {"<|end|>", 3}}).end_tokens() == Tokens{2, 5, 6});
  GgufVocabulary marked("gpt2", {{"</s>", 4}, {"a"}, {"b"}, {"c"}});
  marked.set("tokenizer.ggml.eos_token_id", 3).set("tokenizer.ggml.eom_token_id", 1);
  CHECK(marked.set("tokenizer.ggml.eot_token_id", 32010).end_tokens() == Tokens{1, 3});
  CHECK(GgufVocabulary("gpt2", {{"<|return|>", 3}, {"<|end|>", 3}, {"<|call|>", 3}}).end_tokens() == Tokens{0, 2});
  CHECK(GgufVocabulary("gpt2", std::vector<GgufToken>(12, {","})).end_tokens().empty());
  CHECK(GgufVocabulary("gpt2", std::vector<GgufToken>(12, {"<stop>", 3})).end_tokens() == Tokens{11});
}

TEST_CASE("long runs take far less than quadratic time") {
  const Tokenizer tokenizer = load(byte_level_json);
  for (const std::string_view unit : {"a", " ", "<s", " <m>", "\u0301\u0323"}) {
    std::string text;
    while (text.size() < 512 * KiB) text += unit;
    const double start = now_seconds();
    tokenizer.encode(text);
    CHECK(now_seconds() - start < 20);  // about 0.05 s when linear, and minutes when not
  }
}

std::string repeated_text(std::string_view unit, size_t times) {
  std::string text;
  for (size_t i = 0; i < times; ++i) text += unit;
  return text;
}

TEST_CASE("a text far past the context is refused, and any other has the tokens that it has without a limit") {
  constexpr size_t context = 100;
  for (const std::string& json : {byte_level_json, sentencepiece_json}) {
    const Tokenizer tokenizer = load(json);
    for (const std::string_view unit : {"a", "abc", " a", "e\u0301", "€", "<s>", "z", "zzzzzzzzzzzza", "  <m>"}) {
      for (const size_t times : {30, 2000, 4200, 4400, 9000, 18000}) {
        CAPTURE(unit);
        CAPTURE(times);
        const std::string text = repeated_text(unit, times);
        const Tokens all = tokenizer.encode(text);
        const auto limited = [&] { return tokenizer.encode(text, {.context = context}); };
        if (all.size() <= 4296) {
          CHECK(limited() == all);
        } else {
          CHECK(contains(error_of(limited), "over 4296 tokens, and the context holds 100"));
        }
      }
    }
    CHECK(contains(error_of([&] { tokenizer.encode(std::string(MiB, 'a'), {.context = context}); }), "MiB of text"));
  }
}

TEST_CASE("a huge word is known to have many tokens after a look at its start") {
  TokenCountBound bound;
  bound.add_token(std::string(8, 'a'));
  bound.add_token(std::string(32, 'b'));
  size_t seen = 0;
  const auto encodable = [&](std::string_view /*character*/) {
    ++seen;
    return true;
  };
  CHECK(bound.least_tokens(std::string(MiB, 'a'), 100, encodable) == 100);
  CHECK(seen <= 800);
  CHECK(bound.least_tokens(std::string(320, 'b'), 100, encodable) == 10);
}

TEST_CASE("a stream holds back a character until it is whole") {
  const Tokenizer tokenizer = load(sentencepiece_json);
  TextStream stream(tokenizer, false);
  CHECK(stream.push(5).empty());
  CHECK(stream.push(6).empty());
  CHECK(stream.push(7) == "€");
  CHECK(stream.finish().empty());
}

TEST_CASE("a stream replaces each broken sequence once") {
  const Tokenizer tokenizer = load(sentencepiece_json);
  CHECK(stream_all(tokenizer, {5, 6, 3}, false) == "\uFFFDa");
  CHECK(stream_all(tokenizer, {6, 7, 3, 5}, false) == "\uFFFD\uFFFDa\uFFFD");
  CHECK(stream_all(tokenizer, {8, 7, 6}, false) == "\uFFFD\uFFFD\uFFFD");  // a surrogate
}

TEST_CASE("a stream hides control tokens, and drops one space only at the start of a text") {
  const Tokenizer tokenizer = load(sentencepiece_json);
  CHECK(stream_all(tokenizer, {1, 4, 1, 4}, true) == "a a");
  CHECK(stream_all(tokenizer, {2, 4}, true) == " a");
  CHECK(stream_all(tokenizer, {4, 4}, false) == " a a");
  CHECK(stream_all(load(byte_level_json), {3, 8, 9, 10, 13}, true) == " é<m>");
}

}  // namespace
}  // namespace hotrow::test

#include "runtime/generation/stop_strings.h"

#include <doctest/doctest.h>

#include "runtime/base/json.h"
#include "tests/support/tiny_model.h"

namespace hotrow::test {
namespace {

constexpr Token turn_token = 256;

// Each byte is a token, and <turn> is a control token.
Tokenizer tokenizer_with_turns() {
  Json document = Json::parse(tiny_tokenizer());
  document["added_tokens"] = {{{"id", turn_token}, {"content", "<turn>"}, {"special", true}}};
  return Tokenizer::from_json(document.dump(), "tiny");
}

TEST_CASE("a stop string is found however the text is cut, and nothing else is lost") {
  const Tokenizer tokenizer = tokenizer_with_turns();
  for (const auto& [text, expected] :
       {std::pair<std::string, std::string>("xaaaby", "xa"), {"éé!aab", "é"}, {"abaa", "abaa"}}) {
    for (size_t size = 1; size <= text.size(); ++size) {
      StopStrings stops(tokenizer, {"aab", "é!"});
      std::string given;
      for (size_t i = 0; i < text.size(); i += size) given += stops.push(text.substr(i, size));
      CHECK(given + stops.finish() == expected);
      CHECK(stops.match().has_value() == (text != expected));
    }
  }
}

TEST_CASE("a stop string can spell a control token, whose spelling no other string sees") {
  StopStrings stops(tokenizer_with_turns(), {"urn", ".<turn>user"});
  CHECK(stops.push("Yes.") == "Yes");
  CHECK(stops.push_control(turn_token).empty());
  CHECK(stops.push("us, no.") == ".us, no");
  CHECK(stops.push_control(turn_token).empty());
  CHECK(stops.push("user: and").empty());
  CHECK((stops.match() == 1U && !stops.find(turn_token)));
  CHECK(StopStrings(tokenizer_with_turns(), {"a", "<turn>"}).find(turn_token) == 1U);
}

}  // namespace
}  // namespace hotrow::test

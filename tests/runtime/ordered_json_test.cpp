#include "runtime/base/ordered_json.h"

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

TEST_CASE("a request's JSON keeps its keys' order and long integers, and a repeated key its last value") {
  const OrderedJson json = parse_ordered_json(R"({"z":0,"a":[-100000000000000000000001,2.5,{}],"z":"\n"})", "it");
  CHECK(dump_spaced(OrderedJson(json)) == R"({"z": "\n", "a": [-100000000000000000000001, 2.5, {}]})");
  CHECK(number_in(find_member(json, "a")->front()) == -100000000000000000000001.0);
}

TEST_CASE("an object can have as many keys as a request has values, and no more") {
  std::string text = "{";
  for (size_t key = usual_max_json_values - 1; key > 0; --key) text += fmt::format(R"("{0}":{0},)", key);
  text.back() = '}';
  const OrderedJson json = parse_ordered_json(text, "it");
  CHECK((json.size() == usual_max_json_values - 1 && json.back() == 1 && *find_member(json, "1234") == 1234));
  CHECK(contains(error_of([&] { parse_ordered_json("[" + text + "]", "it"); }), "more than 250000 values"));
}

TEST_CASE("JSON may nest 64 levels deep, and brackets in a string do not count") {
  const std::string deepest = std::string(64, '[') + R"("\"[[")" + std::string(64, ']');
  CHECK(dump_spaced(parse_ordered_json(deepest, "it")) == deepest);
  CHECK(contains(error_of([&] { parse_ordered_json("[" + deepest + "]", "it"); }), "nested more than 64"));
}

}  // namespace
}  // namespace hotrow::test

#include "apps/api/fields.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>

#include "apps/api/known_fields.h"

namespace hotrow::app {
namespace {

constexpr size_t most_named_fields = 64, max_field_name_bytes = 64;

// Whether `edits` insertions, deletions, changes or swaps of neighbours can make one into the other.
bool is_within(size_t edits, std::string_view a, std::string_view b) {
  const size_t same = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return a.size() + b.size() <= edits;
  if (edits == 0) return false;
  const bool is_swap = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return is_within(edits - 1, a.substr(1), b) || is_within(edits - 1, a, b.substr(1)) ||
         is_within(edits - 1, a.substr(is_swap ? 2 : 1), b.substr(is_swap ? 2 : 1));
}

// Case and separators do not count, so maxTokens is one of max_tokens.
bool is_near_miss(std::string_view given, std::string_view name) {
  const auto plain = [](std::string_view text) {
    std::string letters = boost::to_lower_copy(std::string(text));
    std::erase_if(letters, [](char byte) { return byte == '_' || byte == '-'; });
    return letters;
  };
  const std::string letters = plain(name);
  return is_within(letters.size() < 4 ? 0 : letters.size() < 10 ? 1 : 2, plain(given), letters);
}

}  // namespace

void Fields::ignore(std::string_view name) const {
  if (ignored_.size() < most_named_fields)
    ignored_.push_back(prefix_ + std::string(name.substr(0, max_field_name_bytes)));
}

std::string Fields::problem_with(const std::string& name, const OrderedJson& value) const {
  const auto known = known_fields().find(name);
  if (prefix_.empty() && known != known_fields().end())
    return known->second.accepts(value) ? "" : fmt::format("is not supported; {}", known->second.advice);
  const auto meant = name.size() > max_field_name_bytes
                         ? read_.end()
                         : std::ranges::find_if(read_, [&](std::string_view own) { return is_near_miss(name, own); });
  if (meant != read_.end()) return fmt::format("is not known; did you mean `{}`?", *meant);
  ignore(name);
  return "";
}

void Fields::settle_unread() const {
  constexpr size_t most_fields = 1024;
  if (object_.size() > most_fields)
    throw http::Refusal(400, fmt::format("an object has over {} fields; send fewer", most_fields));
  std::string first;
  std::vector<std::string> problems;
  for (auto member = object_.begin(); member != object_.end() && problems.size() < most_named_fields; ++member) {
    if (member->is_null() || read_.contains(member.key())) continue;
    const std::string problem = problem_with(member.key(), *member);
    if (problem.empty()) continue;
    if (problems.empty()) first = prefix_ + member.key();
    problems.push_back(fmt::format("`{}{}` {}", prefix_, member.key(), problem));
  }
  if (!problems.empty()) throw http::Refusal(400, fmt::format("{}", fmt::join(problems, "\n")), first);
}

}  // namespace hotrow::app

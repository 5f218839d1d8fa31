#pragma once

#include <list>
#include <map>
#include <string_view>

namespace hotrow {

// The objects of a nlohmann::basic_json, with keys in the order in which they were added. The library's own
// ordered_map searches linearly, so a large object takes it quadratic time. This has a tree, which unlike a hash table
// no choice of keys can slow.
template <class Key, class Value, class... Unused>
class InsertionOrderedMap {
  using Entries = std::list<std::pair<const Key, Value>>;

 public:
  using key_type = Key;
  using mapped_type = Value;
  using key_compare = std::less<>;
  using value_type = std::pair<const Key, Value>;
  using size_type = size_t;
  using iterator = typename Entries::iterator;
  using const_iterator = typename Entries::const_iterator;

  InsertionOrderedMap() = default;
  InsertionOrderedMap(const InsertionOrderedMap& other) {
    for (const auto& [key, value] : other) emplace(key, value);
  }
  InsertionOrderedMap(InsertionOrderedMap&&) noexcept = default;
  InsertionOrderedMap& operator=(const InsertionOrderedMap&) = delete;
  bool operator==(const InsertionOrderedMap& other) const { return entries_ == other.entries_; }

  iterator begin() { return entries_.begin(); }
  iterator end() { return entries_.end(); }
  const_iterator begin() const { return entries_.begin(); }
  const_iterator end() const { return entries_.end(); }
  const_iterator cbegin() const { return begin(); }
  const_iterator cend() const { return end(); }
  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  iterator find(std::string_view key) {
    const auto found = index_.find(key);
    return found != index_.end() ? found->second : end();
  }
  const_iterator find(std::string_view key) const { return const_cast<InsertionOrderedMap&>(*this).find(key); }

  template <class Given>
  std::pair<iterator, bool> emplace(std::string_view key, Given&& value) {
    if (const iterator found = find(key); found != end()) return {found, false};
    const iterator added = entries_.emplace(end(), key, std::forward<Given>(value));
    index_.emplace(added->first, added);
    return {added, true};
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

 private:
  Entries entries_;
  std::map<std::string_view, iterator> index_;  // its keys are views of theirs
};

}  // namespace hotrow

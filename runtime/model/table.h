#pragma once

#include <array>
#include <cstddef>

namespace hotrow {

// An array that an enum indexes.
template <class Key, size_t Count, class T>
struct Table : std::array<T, Count> {
  T& operator[](Key key) { return this->at(static_cast<size_t>(key)); }
  const T& operator[](Key key) const { return this->at(static_cast<size_t>(key)); }
};

}  // namespace hotrow

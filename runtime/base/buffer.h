#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace hotrow {

struct PageReleaser {
  size_t bytes = 0;
  void operator()(void* pages) const;
};
using Pages = std::unique_ptr<void, PageReleaser>;

// Throws an Error if the system refuses.
Pages allocate_pages(size_t bytes);
// A hint, for part of what allocate_pages() gave.
void prefer_huge_pages(void* start, size_t bytes);

// A page-aligned array of zeros. It costs memory only where it is touched, so the worst case can be reserved at load.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;
  explicit Buffer(size_t count) : pages_(allocate_pages(count * sizeof(T))) {}

  T* data() const { return static_cast<T*>(pages_.get()); }
  size_t bytes() const { return pages_.get_deleter().bytes; }
  size_t size() const { return bytes() / sizeof(T); }
  std::span<T> span() const { return {data(), size()}; }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  Pages pages_;
};

struct RowsView {
  float* data = nullptr;
  size_t stride = 0;

  float* operator[](size_t row) const { return data + row * stride; }
  RowsView from_column(size_t column) const { return {data + column, stride}; }
};

// Rows of floats, each zero-padded to whole vectors. The stride avoids powers of two, which collide in the cache.
class Rows {
 public:
  Rows() = default;
  Rows(size_t count, size_t width) : stride_(stride_for(width)), values_(count * stride_) {}
  static size_t stride_for(size_t width) { return (width + 63) / 64 * 64 + 16; }

  float* operator[](size_t row) const { return values_.data() + row * stride_; }
  operator RowsView() const { return {values_.data(), stride_}; }

 private:
  size_t stride_ = 0;
  Buffer<float> values_;
};

}  // namespace hotrow

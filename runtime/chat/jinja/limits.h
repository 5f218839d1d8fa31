#pragma once

#include <cstddef>
#include <stdexcept>
#include <utility>

// A template comes with a model, so it may be hostile. Values charge their time and memory to the thread's account,
// so that no operation can forget to.
namespace hotrow::jinja {

// What went wrong in a template. Template adds the name, the line and the fix.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  int line = 0;
};

// The steps or the memory ran out.
class Exhaustion : public Fault {
 public:
  using Fault::Fault;
};

// Limits the steps and memory of this thread's values for as long as it lives.
class Limits {
 public:
  Limits();
  Limits(const Limits&) = delete;
  ~Limits();
};

void spend(size_t steps);
// For searching or copying.
inline void spend_on_bytes(size_t bytes) { spend(1 + bytes / 256); }
// For going through a text by hand.
inline void spend_on_characters(size_t bytes) { spend(1 + bytes / 4); }

// Memory that a value holds.
class Reservation {
 public:
  Reservation() = default;
  Reservation(const Reservation& other) { grow(other.bytes_); }
  Reservation(Reservation&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Reservation();

  void grow(size_t bytes);

 private:
  size_t bytes_ = 0;
};

// One level of recursion, counted in `depth`.
class Nesting {
 public:
  Nesting(size_t& depth, size_t limit);
  Nesting(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  size_t& depth_;
};

void require_depth(size_t depth, size_t limit);

}  // namespace hotrow::jinja

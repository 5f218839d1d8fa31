#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

namespace hotrow::app {

// Parsing, rendering and tokenizing a large request takes a core and many times its size in memory. So large requests
// take turns, the smaller first, and small ones wait for none. Safe to share between threads.
class ReadingTurns {
 public:
  // The constructor waits for the turn, which lasts as long as the object. It throws a Refusal if too many are ahead.
  class Turn {
   public:
    Turn(ReadingTurns& turns, size_t body_bytes);
    Turn(const Turn&) = delete;
    ~Turn();

   private:
    ReadingTurns* turns_ = nullptr;  // null for a small request
  };

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::multiset<double> waiting_;  // when each is due, in seconds
  bool taken_ = false;
};

}  // namespace hotrow::app

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hotrow {

// Many short strings in one buffer of under 4 GiB, at 4 bytes of overhead each where std::string takes 32.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    ends_.push_back(static_cast<uint32_t>(bytes_.size()));
  }
  std::string_view operator[](size_t index) const {
    const uint32_t start = index == 0 ? 0 : ends_[index - 1];
    return {bytes_.data() + start, ends_[index] - start};
  }
  size_t size() const { return ends_.size(); }

 private:
  std::string bytes_;
  std::vector<uint32_t> ends_;
};

}  // namespace hotrow

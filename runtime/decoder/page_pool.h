#pragma once

#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace hotrow {

using Page = uint32_t;
constexpr Page no_page = UINT32_MAX;

// Counts the owners of a group's pages. The last page to be freed is the next to be taken, so that no more memory is
// touched than has been in use at one time.
class PagePool {
 public:
  explicit PagePool(size_t pages) : owners_(pages), free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  size_t free_pages() const { return free_.size(); }
  size_t owners(Page page) const { return owners_[page]; }

  Page take() {
    if (free_.empty()) throw std::logic_error("the KV cache has no free page");
    const Page page = free_.back();
    free_.pop_back();
    owners_[page] = 1;
    return page;
  }
  // Both let no_page pass.
  void share(Page page) {
    if (page != no_page) ++owners_[page];
  }
  void release(Page page) {
    if (page != no_page && --owners_[page] == 0) free_.push_back(page);
  }

 private:
  std::vector<uint32_t> owners_;
  std::vector<Page> free_;
};

}  // namespace hotrow

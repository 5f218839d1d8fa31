#pragma once

#include <cstddef>

namespace hotrow::test {

// Calls of operator new so far, on all threads.
size_t allocation_count();

}  // namespace hotrow::test

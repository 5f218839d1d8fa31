#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace hotrow {

constexpr size_t KiB = size_t{1} << 10;
constexpr size_t MiB = size_t{1} << 20;
constexpr size_t GiB = size_t{1} << 30;

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

std::string format_bytes(uint64_t bytes);     // "1.25 GiB"
std::string format_duration(double seconds);  // "40 s", "3 min"

// Seconds on a steady clock, from an arbitrary start.
double now_seconds();

}  // namespace hotrow

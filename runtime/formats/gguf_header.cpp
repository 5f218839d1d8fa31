#include "runtime/formats/gguf_header.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"

namespace hotrow {
namespace {

// Far above real files: 100 keys, 100,000 tensors in an old mixture of experts, 450,000 merges.
constexpr uint64_t max_keys = 1 << 16, max_tensors = 1 << 20, max_list = 1 << 23, max_rank = 4;

constexpr uint32_t string_type = 8, list_type = 9;

template <class T>
double read_as(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  return static_cast<double>(value);
}

struct NumberType {
  size_t size = 0;
  double (*read)(const std::byte*) = nullptr;
};
template <class T>
constexpr NumberType number_type{sizeof(T), read_as<T>};

// By GGUF's id. 7 is bool.
constexpr NumberType number_types[] = {
    number_type<uint8_t>,  number_type<int8_t>,  number_type<uint16_t>, number_type<int16_t>, number_type<uint32_t>,
    number_type<int32_t>,  number_type<float>,   number_type<uint8_t>,  NumberType{},         NumberType{},
    number_type<uint64_t>, number_type<int64_t>, number_type<double>};

}  // namespace

class GgufHeader::Cursor {
 public:
  Cursor(const GgufHeader& header, Bytes content) : header_(header), content_(content) {}
  size_t offset() const { return offset_; }
  Bytes since(size_t start) const { return content_.subspan(start, offset_ - start); }

  Bytes take(uint64_t size) {
    if (size > content_.size() - offset_) {
      header_.refuse(fmt::format("it is truncated or damaged: it has {} bytes, and its header wants {} more at byte {}",
                                 content_.size(), size, offset_));
    }
    offset_ += size;
    return since(offset_ - size);
  }

  template <class T>
  T read() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view text() { return text_of(take(read<uint64_t>())); }

  uint64_t count(uint64_t limit, std::string_view what) {
    const auto value = read<uint64_t>();
    if (value > limit) header_.refuse(fmt::format("it claims {} {}, and the limit is {}", value, what, limit));
    return value;
  }

 private:
  const GgufHeader& header_;
  Bytes content_;
  size_t offset_ = 0;
};

bool is_gguf(Bytes content) { return text_of(content).starts_with("GGUF") || text_of(content).starts_with("PWRI"); }

GgufHeader::GgufHeader(Bytes content, std::string origin) : origin_(std::move(origin)) {
  refuse_lfs_pointer(content, origin_);
  if (!is_gguf(content)) refuse("it is not a GGUF file");
  Cursor cursor(*this, content);
  cursor.take(4);
  read_version(cursor);
  const uint64_t tensors = cursor.count(max_tensors, "tensors"), keys = cursor.count(max_keys, "keys");
  for (uint64_t i = 0; i < keys; ++i) {
    const std::string_view key = cursor.text();
    if (!values_.emplace(key, read_value(cursor, key)).second) {
      refuse(fmt::format("the key {} appears twice", printable(key)));
    }
  }
  read_tensors(cursor, tensors);
  bytes_ = cursor.since(0);
}

void GgufHeader::read_version(Cursor& cursor) const {
  const auto version = cursor.read<uint32_t>();
  if (version == 2 || version == 3) return;
  if (version != 0 && (version & 0xFFFF) == 0) refuse("it is big-endian", "use the little-endian file of this model");
  refuse(
      fmt::format("it has GGUF version {}, and hotrow reads versions 2 and 3", version),
      version > 3 ? "upgrade hotrow, or use an older conversion of the model" : "use a newer conversion of the model");
}

GgufHeader::Value GgufHeader::read_value(Cursor& cursor, std::string_view key) const {
  Value value{cursor.read<uint32_t>()};
  if (value.type == list_type) value = {cursor.read<uint32_t>(), true, cursor.count(max_list, "elements in a list")};
  if (value.type == list_type || value.type >= std::size(number_types)) {
    refuse(fmt::format("the key {} has values of the unknown type {}", printable(key), value.type));
  }
  const size_t start = cursor.offset();
  for (uint64_t i = 0; value.type == string_type && i < value.count; ++i) cursor.text();
  cursor.take(value.count * number_types[value.type].size);
  value.bytes = cursor.since(start);
  return value;
}

void GgufHeader::read_tensors(Cursor& cursor, uint64_t count) {
  const double alignment = number("general.alignment").value_or(32);
  if (!(alignment >= 1 && alignment <= GiB) || alignment != std::floor(alignment) ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    refuse(fmt::format("general.alignment is {}, which is not a power of two up to 2^30", alignment));
  }
  std::set<std::string_view> names;
  for (uint64_t i = 0; i < count; ++i) {
    Tensor& tensor = tensors_.emplace_back(Tensor{cursor.text()});
    const auto refuse_tensor = [&](std::string_view problem) {
      refuse(fmt::format("tensor {} {}", printable(tensor.name), problem));
    };
    if (!names.insert(tensor.name).second) refuse_tensor("appears twice");
    const auto rank = cursor.read<uint32_t>();
    if (rank > max_rank) refuse_tensor(fmt::format("has {} axes, and the limit is {}", rank, max_rank));
    for (uint32_t axis = 0; axis < rank; ++axis) tensor.shape.insert(tensor.shape.begin(), cursor.read<uint64_t>());
    tensor.type = cursor.read<uint32_t>();
    tensor.offset = cursor.read<uint64_t>();
    if (tensor.offset % static_cast<uint64_t>(alignment) != 0 || tensor.offset > uint64_t{1} << 62) {
      refuse_tensor(fmt::format("has the invalid offset {}", tensor.offset));
    }
  }
  for (Tensor& tensor : tensors_) tensor.offset += round_up(cursor.offset(), static_cast<size_t>(alignment));
}

const GgufHeader::Value* GgufHeader::find(std::string_view key, bool text, bool list) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return nullptr;
  if ((found->second.type == string_type) == text && found->second.list == list) return &found->second;
  refuse(fmt::format("the key {} should be a {}{}{}", printable(key), list ? "list of " : "",
                     text ? "string" : "number", list ? "s" : ""));
}

std::optional<std::string_view> GgufHeader::first_key_starting_with(std::string_view prefix) const {
  const auto found = values_.lower_bound(prefix);
  if (found == values_.end() || !found->first.starts_with(prefix)) return std::nullopt;
  return found->first;
}

bool GgufHeader::is_list(std::string_view key) const { return has(key) && values_.at(key).list; }

std::optional<double> GgufHeader::number(std::string_view key) const {
  const Value* value = find(key, false, false);
  if (value == nullptr) return std::nullopt;
  return number_types[value->type].read(value->bytes.data());
}

std::optional<std::string_view> GgufHeader::text(std::string_view key) const {
  const Value* value = find(key, true, false);
  if (value == nullptr) return std::nullopt;
  return Cursor(*this, value->bytes).text();
}

std::vector<double> GgufHeader::numbers(std::string_view key) const {
  const Value* value = find(key, false, true);
  std::vector<double> list(value != nullptr ? value->count : 0);
  for (size_t i = 0; i < list.size(); ++i) {
    list[i] = number_types[value->type].read(&value->bytes[i * number_types[value->type].size]);
  }
  return list;
}

Bytes GgufHeader::wide_integers(std::string_view key) const {
  constexpr uint32_t uint64_type = 10, int64_type = 11;
  const Value* value = find(key, false, true);
  if (value == nullptr) return {};
  if (value->type == uint64_type || value->type == int64_type) return value->bytes;
  refuse(fmt::format("the key {} should be a list of 64-bit integers", printable(key)));
}

std::vector<std::string_view> GgufHeader::texts(std::string_view key) const {
  const Value* value = find(key, true, true);
  if (value == nullptr) return {};
  Cursor cursor(*this, value->bytes);
  std::vector<std::string_view> list(value->count);
  for (std::string_view& element : list) element = cursor.text();
  return list;
}

void GgufHeader::refuse(std::string_view problem, std::string_view fix) const {
  throw Error(fmt::format("{}: {}", origin_, problem),
              std::string(fix.empty() ? "download or copy the file again" : fix));
}

}  // namespace hotrow

#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/file.h"

namespace hotrow {

// Whether `content` starts as a GGUF file does, or as PowerInfer's variant of it.
bool is_gguf(Bytes content);

// The keys and tensor records at the start of a GGUF file, as views of its content. The tensors' data need not be
// there.
class GgufHeader {
 public:
  struct Tensor {
    std::string_view name;
    std::vector<size_t> shape;  // outermost axis first, as in safetensors
    uint32_t type = 0;          // GGUF's id
    uint64_t offset = 0;        // from the start of the file
  };

  // `origin` names the file in errors.
  GgufHeader(Bytes content, std::string origin);

  const std::string& origin() const { return origin_; }
  bool is_powerinfer() const { return text_of(bytes_).starts_with("PWRI"); }
  Bytes bytes() const { return bytes_; }  // enough to construct this again
  const std::vector<Tensor>& tensors() const { return tensors_; }

  // A key that is absent gives nothing, or an empty list. One of the wrong kind is an Error.
  bool has(std::string_view key) const { return values_.contains(key); }
  std::optional<std::string_view> first_key_starting_with(std::string_view prefix) const;
  bool is_list(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;  // of any numeric type, or a bool
  std::optional<std::string_view> text(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  Bytes wide_integers(std::string_view key) const;  // a list of 64-bit ones, which a double would round
  std::vector<std::string_view> texts(std::string_view key) const;

  // Throws an Error that names the file. The default fix is to fetch it again.
  [[noreturn]] void refuse(std::string_view problem, std::string_view fix = {}) const;

 private:
  class Cursor;
  struct Value {
    uint32_t type = 0;  // of the elements, in a list
    bool list = false;
    uint64_t count = 1;
    Bytes bytes;
  };

  void read_version(Cursor& cursor) const;
  Value read_value(Cursor& cursor, std::string_view key) const;
  void read_tensors(Cursor& cursor, uint64_t count);
  const Value* find(std::string_view key, bool text, bool list) const;

  std::string origin_;
  Bytes bytes_;
  std::map<std::string_view, Value> values_;
  std::vector<Tensor> tensors_;
};

}  // namespace hotrow

#include "runtime/formats/torch_tensor.h"

#include <fmt/core.h>
#include <zip.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <memory>

#include "runtime/base/error.h"
#include "runtime/base/plain_text.h"
#include "runtime/base/units.h"
#include "runtime/weights/scalar.h"

namespace hotrow {
namespace {

// A real pickle has 160 bytes. A row of a matrix is saved with the whole matrix: 20 MiB for a 70B model's counts.
constexpr size_t max_pickle_bytes = 64 * KiB, max_storage_bytes = 64 * MiB, max_elements = 1 << 20;

constexpr std::string_view rebuild_tensor = "torch._utils\n_rebuild_tensor_v2";
constexpr std::string_view ordered_dict = "collections\nOrderedDict";

[[noreturn]] void refuse_damaged(const std::string& problem) {
  throw Error(problem, "download or copy the file again");
}

[[noreturn]] void refuse_content(const std::string& problem) {
  throw Error(problem, "save one plain one-dimensional tensor with torch.save, in PyTorch 1.6 or later");
}

template <class T>
float read_number(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  if constexpr (std::is_enum_v<T>) {
    return to_float(value);
  } else {
    return static_cast<float>(value);
  }
}

struct StorageType {
  std::string_view global;
  size_t size;
  float (*read)(const std::byte*);
};

constexpr StorageType storage_types[] = {
    {"torch\nFloatStorage", 4, read_number<float>}, {"torch\nDoubleStorage", 8, read_number<double>},
    {"torch\nHalfStorage", 2, read_number<Half>},   {"torch\nBFloat16Storage", 2, read_number<BFloat>},
    {"torch\nIntStorage", 4, read_number<int32_t>}, {"torch\nLongStorage", 8, read_number<int64_t>}};

const StorageType* find_storage_type(std::string_view global) {
  for (const StorageType& type : storage_types) {
    if (type.global == global) return &type;
  }
  return nullptr;
}

// A zip file in memory.
class Archive {
 public:
  explicit Archive(Bytes content) {
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t* source = zip_source_buffer_create(content.data(), content.size(), 0, &error);
    if (source != nullptr) zip_.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
    const std::string cause = zip_error_strerror(&error);
    zip_error_fini(&error);
    if (zip_) return;
    zip_source_free(source);
    refuse_damaged(fmt::format("it is truncated, or is not a file of torch.save ({})", cause));
  }

  std::string only_pickle() const {
    std::vector<std::string> names;
    for (zip_int64_t index = 0; index < zip_get_num_entries(zip_.get(), 0); ++index) {
      const char* name = zip_get_name(zip_.get(), index, 0);
      if (name != nullptr && std::string_view(name).ends_with(".pkl")) names.emplace_back(name);
    }
    if (names.size() != 1) refuse_content(fmt::format("it holds {} pickles, not one", names.size()));
    return names.front();
  }

  bool has(const std::string& name) const { return zip_name_locate(zip_.get(), name.c_str(), 0) >= 0; }

  // Inflates no more than `limit` bytes, whatever the entry claims.
  std::string read(const std::string& name, size_t limit) const {
    zip_stat_t entry;
    if (zip_stat(zip_.get(), name.c_str(), 0, &entry) != 0) refuse_damaged(fmt::format("it lacks {}", printable(name)));
    if (entry.size > limit) {
      refuse_content(fmt::format("{} has {} bytes, and the limit is {}", printable(name), entry.size, limit));
    }
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen(zip_.get(), name.c_str(), 0), zip_fclose);
    std::string data(entry.size, '\0');
    const bool whole = file && zip_fread(file.get(), data.data(), data.size()) == std::ssize(data);
    // libzip compares the CRC when it meets the end. torch.save can be told to leave the CRC zero.
    char beyond = 0;
    if (!whole || (entry.crc != 0 && zip_fread(file.get(), &beyond, 1) != 0)) {
      refuse_damaged(fmt::format("{} is damaged", printable(name)));
    }
    return data;
  }

 private:
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_{nullptr, zip_discard};
};

// What a pickle describes, as a graph: calls are recorded, never made.
class Pickle {
 public:
  enum class Kind { number, text, global, tuple, persistent_id, call };
  struct Node {
    Kind kind;
    int64_t number = 0;
    std::string_view text;           // a global is "MODULE\nNAME"
    std::vector<const Node*> parts;  // a call has the callee and the tuple of arguments
  };

  // Keeps views of `program`.
  explicit Pickle(std::string_view program) : rest_(program) {
    while (step()) {
    }
  }

  const Node& result() const { return *stack_.back(); }

 private:
  // False after the last opcode.
  bool step() {
    switch (const auto opcode = read<uint8_t>()) {
      case 0x80:  // PROTO
        if (const auto protocol = read<uint8_t>(); protocol > 3) {
          refuse_content(fmt::format("it has pickle protocol {}, not the default 2", protocol));
        }
        return true;
      case 'c':  // GLOBAL
        return push({.kind = Kind::global, .text = read_global()});
      case 'X':  // BINUNICODE
        return push({.kind = Kind::text, .text = take(read<uint32_t>())});
      case 'K':  // BININT1
        return push({Kind::number, read<uint8_t>()});
      case 'M':  // BININT2
        return push({Kind::number, read<uint16_t>()});
      case 'J':  // BININT
        return push({Kind::number, read<int32_t>()});
      case 0x88:  // NEWTRUE
      case 0x89:  // NEWFALSE
        return push({Kind::number, opcode == 0x88 ? 1 : 0});
      case '(':  // MARK
        marks_.push_back(stack_.size());
        return true;
      case 't':  // TUPLE
        return gather(Kind::tuple, pop_mark());
      case ')':  // EMPTY_TUPLE
        return gather(Kind::tuple, 0);
      case 0x85:  // TUPLE1
      case 0x86:
      case 0x87:
        return gather(Kind::tuple, opcode - 0x84);
      case 'Q':  // BINPERSID
        return gather(Kind::persistent_id, 1);
      case 'R':  // REDUCE
        return gather(Kind::call, 2);
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        require(!stack_.empty());
        memo_[opcode == 'q' ? read<uint8_t>() : read<uint32_t>()] = stack_.back();
        return true;
      case 'h':  // BINGET
      case 'j':  // LONG_BINGET
        stack_.push_back(memo_[opcode == 'h' ? read<uint8_t>() : read<uint32_t>()]);
        require(stack_.back() != nullptr);
        return true;
      case '.':  // STOP
        require(stack_.size() == 1);
        return false;
      default:
        refuse_content(fmt::format("it holds something other than a tensor (pickle opcode 0x{:02X})", opcode));
    }
  }

  static void require(bool condition) {
    if (!condition) refuse_damaged("its pickle is damaged");
  }

  std::string_view take(size_t size) {
    require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T read() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view read_global() {
    const std::string_view name = take(rest_.find('\n', rest_.find('\n') + 1));
    take(1);
    if (name == rebuild_tensor || name == ordered_dict || find_storage_type(name) != nullptr) return name;
    std::string dotted(name);
    std::replace(dotted.begin(), dotted.end(), '\n', '.');
    refuse_content(fmt::format("its pickle uses {}, which is not supported", printable(dotted)));
  }

  // The number of values above the last mark.
  size_t pop_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  bool gather(Kind kind, size_t count) {
    require(count <= stack_.size());
    Node node{.kind = kind, .parts = {stack_.end() - static_cast<ptrdiff_t>(count), stack_.end()}};
    stack_.resize(stack_.size() - count);
    return push(std::move(node));
  }

  bool push(Node node) {
    stack_.push_back(&nodes_.emplace_back(std::move(node)));
    return true;
  }

  std::string_view rest_;
  std::deque<Node> nodes_;
  std::vector<const Node*> stack_;
  std::vector<size_t> marks_;
  std::map<uint32_t, const Node*> memo_;
};

using Kind = Pickle::Kind;

// Counted in elements of the storage.
struct TensorView {
  const StorageType* type;
  std::string_view storage_key;
  size_t offset, length, stride;
};

void require_tensor(bool condition) {
  if (!condition) refuse_content("it holds something other than a tensor");
}

const Pickle::Node& part(const Pickle::Node& whole, size_t index, Kind kind) {
  require_tensor(index < whole.parts.size() && whole.parts[index]->kind == kind);
  return *whole.parts[index];
}

size_t natural(const Pickle::Node& whole, size_t index) {
  const int64_t number = part(whole, index, Kind::number).number;
  require_tensor(number >= 0);
  return number;
}

// rebuild_tensor(("storage", class, key, device, size), offset, shape, strides, requires_grad, hooks)
TensorView read_view(const Pickle::Node& root) {
  require_tensor(root.kind == Kind::call && part(root, 0, Kind::global).text == rebuild_tensor);
  const Pickle::Node& arguments = part(root, 1, Kind::tuple);
  const Pickle::Node& storage = part(part(arguments, 0, Kind::persistent_id), 0, Kind::tuple);
  const StorageType* type = find_storage_type(part(storage, 1, Kind::global).text);
  require_tensor(arguments.parts.size() == 6 && part(storage, 0, Kind::text).text == "storage" && type != nullptr);
  const Pickle::Node& shape = part(arguments, 2, Kind::tuple);
  if (shape.parts.size() != 1) refuse_content(fmt::format("its tensor has {} axes, not one", shape.parts.size()));
  return {type, part(storage, 2, Kind::text).text, natural(arguments, 1), natural(shape, 0),
          natural(part(arguments, 3, Kind::tuple), 0)};
}

std::vector<float> read_elements(const TensorView& view, Bytes storage) {
  if (view.length > max_elements) {
    refuse_content(fmt::format("its tensor has {} elements, and the limit is {}", view.length, max_elements));
  }
  std::vector<float> values(view.length);
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t index = view.offset + i * view.stride;
    if (index >= storage.size() / view.type->size) refuse_damaged("its tensor reaches beyond its data");
    values[i] = view.type->read(&storage[index * view.type->size]);
    if (!std::isfinite(values[i])) refuse_damaged(fmt::format("element {} is {}", i, values[i]));
  }
  return values;
}

std::vector<float> read_vector(Bytes content) {
  if (text_of(content).starts_with('\x80')) refuse_content("it has the old format of torch.save, which is not a zip");
  if (content.empty()) refuse_damaged("it is empty");
  const Archive archive(content);
  const std::string pickle_name = archive.only_pickle(), root = pickle_name.substr(0, pickle_name.rfind('/') + 1);
  if (archive.has(root + "byteorder") && archive.read(root + "byteorder", KiB) == "big") {
    throw Error("it is big-endian", "load it with PyTorch on this machine, and save it again");
  }
  const std::string program = archive.read(pickle_name, max_pickle_bytes);
  const TensorView view = read_view(Pickle(program).result());
  return read_elements(view,
                       bytes_of(archive.read(fmt::format("{}data/{}", root, view.storage_key), max_storage_bytes)));
}

}  // namespace

std::vector<float> parse_torch_vector(Bytes content, const std::string& origin) {
  refuse_lfs_pointer(content, origin);
  try {
    return read_vector(content);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", origin, error.what()), error.fix());
  }
}

}  // namespace hotrow

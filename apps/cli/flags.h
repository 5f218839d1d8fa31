#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/ordered_json.h"
#include "scheduler/engine/engine.h"

namespace hotrow::app {

using Arguments = std::span<const char* const>;

// A command's flags. `names` is "long" or "long,s". Values are stored by parse().
class Flags {
 public:
  Flags(std::string command, std::string summary, Reporter& reporter);

  void add(const char* names, bool& value, const char* help);
  void add(const char* names, const char* placeholder, std::optional<std::string>& value, const char* help);
  void add(const char* names, const char* placeholder, std::function<void(const std::string&)> store, std::string help);
  // Unlike a path, its value must be UTF-8.
  void add_text(const char* names, std::optional<std::string>& value, const char* help);
  // The same, not empty, and it may be repeated.
  void add_texts(const char* names, std::vector<std::string>& values, const char* help);
  // In GiB, or with a unit.
  void add_size(const char* name, std::optional<uint64_t>& bytes, const char* help);
  // Takes several values, and may be repeated.
  void add_list(const char* names, const char* placeholder, std::vector<std::string>& values, const char* help);

  // A number from `low` to `high`; whole if T is an integer.
  template <class T>
  void add_number(const char* names, T& value, double low, double high, std::string help) {
    add(
        names, std::is_integral_v<T> ? "N" : "X",
        [=, &value](const std::string& text) {
          value = static_cast<T>(parse_number(names, text, low, high, std::is_integral_v<T>));
        },
        std::move(help));
  }

  // A command takes only the flags that it acts on.
  void add_model(ModelRequest& request);               // -m, --refresh and --yes
  void add_machine(EngineRequest& request);            // threads, ISA and devices
  void add_packing(EngineRequest& request);            // both, and the quality
  void add_planning(EngineRequest& request);           // those, and the context and placement
  void add_engine(EngineRequest& request);             // those, and how the GPU runs it
  void add_generating_engine(EngineRequest& request);  // those, and speculation
  void add_draft_model(std::string& name);
  void add_template_variables(OrderedJson& variables);

  // By their long names. The second would be ignored.
  void forbid_together(const char* first, const char* second);

  // Returns false if it printed the help instead. Wrong usage is a UsageError.
  bool parse(Arguments arguments) const;

  static long double parse_number(std::string_view names, const std::string& text, double low, double high, bool whole);

 private:
  struct Flag {
    const char* names;
    const char* placeholder;  // null for a switch
    std::function<void(const std::string&)> store;
    std::string help;
    bool required = false;
    bool repeats = false;
    bool takes_several = false;
  };

  std::string command_;
  std::string summary_;
  Reporter& reporter_;
  std::vector<Flag> flags_;
  std::vector<std::pair<const char*, const char*>> conflicts_;
};

}  // namespace hotrow::app

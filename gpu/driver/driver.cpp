#include "gpu/driver/driver.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "runtime/base/error.h"

namespace hotrow::gpu {
namespace {

std::string resolved_path(void* library) {
  const link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) return {};
  std::error_code error;
  const std::filesystem::path resolved = std::filesystem::canonical(map->l_name, error);
  return error ? map->l_name : resolved.string();
}

}  // namespace

Driver::Driver(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Error(dlerror(), "install the NVIDIA driver");
  path = resolved_path(handle);

  const auto find = [&](const char* symbol) {
    void* address = dlsym(handle, symbol);
    if (address == nullptr && missing_symbol.empty()) missing_symbol = symbol;
    return address;
  };
#define HOTROW_RESOLVE_CALL(name, suffix, ...) name = reinterpret_cast<decltype(name)>(find(#name #suffix));
  HOTROW_DRIVER_CALLS(HOTROW_RESOLVE_CALL)
}

}  // namespace hotrow::gpu

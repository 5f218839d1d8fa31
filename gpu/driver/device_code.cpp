#include "gpu/driver/device_code.h"

#ifdef HOTROW_FATBIN
// clang-format off
asm(".pushsection .rodata\n"
    ".balign 64\n"
    "hotrow_fatbin:\n"
    ".incbin \"" HOTROW_FATBIN "\"\n"
    "hotrow_fatbin_end:\n"
    ".popsection");
// clang-format on
extern "C" __attribute__((visibility("hidden"))) const unsigned char hotrow_fatbin[], hotrow_fatbin_end[];
#endif

namespace hotrow::gpu {

DeviceCode embedded_device_code() {
#ifdef HOTROW_FATBIN
  return {.fatbin = hotrow_fatbin,
          .targets = HOTROW_GPU_TARGETS,
          .toolkit_version = HOTROW_TOOLKIT,
          .bytes = static_cast<size_t>(hotrow_fatbin_end - hotrow_fatbin)};
#else
  return {};
#endif
}

}  // namespace hotrow::gpu

#include "runtime/formats/container.h"

#include <doctest/doctest.h>

#include "runtime/base/units.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

struct SmallContainer {
  SmallContainer() {
    ContainerWriter writer(path);
    writer.add("text", bytes_of(std::string(64, 't')));
    writer.add("empty", {});
    writer.finish();
    content = read_file(path, KiB);
  }

  std::string error_with(std::string_view bytes) const {
    write_file_atomically(path, bytes_of(bytes));
    return error_of([&] { Container(path).verify(1, true); });
  }

  TemporaryFolder folder;
  Path path = folder.path() / "small.hotrow";
  std::string content;
};

TEST_CASE("sections come back aligned and whole, across the writer's buffer") {
  const TemporaryFolder folder;
  const std::string large = std::string(8 * MiB, 'a') + "end";
  ContainerWriter writer(folder.path() / "a");
  writer.add("odd", bytes_of("abc"));
  writer.add("large", bytes_of(large));
  writer.add_value("number", 2.5);
  CHECK(!exists(folder.path() / "a"));
  writer.finish();

  const Container container(folder.path() / "a");
  container.verify(2, false);
  CHECK((text_of(container.section("large")) == large));
  CHECK(container.array<double>("number", 1)[0] == 2.5);
  CHECK(reinterpret_cast<uintptr_t>(container.section("number").data()) % 64 == 0);
  CHECK(contains(error_of([&] { container.array<double>("number", 2); }), "damaged, in number"));
  CHECK(contains(error_of([&] { container.section("absent"); }), "damaged, in absent"));
}

TEST_CASE("an abandoned writer leaves nothing") {
  const TemporaryFolder folder;
  ContainerWriter(folder.path() / "a").add("text", bytes_of("abc"));
  CHECK(is_empty(folder.path()));
}

TEST_CASE("any changed byte of a container is noticed, bar padding") {
  const SmallContainer small;
  CHECK(small.error_with(small.content) == "no error");
  for (size_t i = 0; i < small.content.size(); ++i) {
    if (i >= 40 && i < 64) continue;  // after the preamble
    std::string changed = small.content;
    changed[i] ^= 0x40;
    CHECK_MESSAGE(contains(small.error_with(changed), "small.hotrow"), i);
  }
}

TEST_CASE("a container of the wrong length, version or kind is named as such") {
  const SmallContainer small;
  for (const size_t size : {8, 39, 40, 100, 255}) {
    CHECK_MESSAGE(contains(small.error_with(small.content.substr(0, size)), "is truncated"), size);
  }
  CHECK(contains(small.error_with(small.content + "x"), "too long"));
  CHECK(contains(small.error_with(std::string(small.content).replace(8, 1, "\x09")), "format version 9"));
  CHECK(contains(small.error_with(""), "is empty"));
  CHECK(contains(small.error_with("GGUF...."), "GGUF"));
}

}  // namespace
}  // namespace hotrow::test

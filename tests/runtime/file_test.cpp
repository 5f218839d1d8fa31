#include "runtime/base/file.h"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "runtime/base/json.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/plain_text.h"
#include "tests/support/helpers.h"

namespace hotrow::test {

TEST_CASE("an atomic write replaces the file and leaves nothing beside it") {
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / "a", bytes_of("old"));
  write_file_atomically(folder.path() / "a", bytes_of("newer"));
  CHECK(read_file(folder.path() / "a", 5) == "newer");
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
  CHECK(contains(error_of([&] { read_file(folder.path() / "a", 4); }), "larger than the limit"));
}

TEST_CASE("an atomic write never replaces a pipe or a device") {
  const TemporaryFolder folder;
  const Path pipe = folder.path() / "pipe";
  REQUIRE(mkfifo(pipe.c_str(), 0600) == 0);
  CHECK(contains(error_of([&] { write_file_atomically(pipe, bytes_of("x")); }), "not a regular file"));
  CHECK(is_fifo(pipe));
}

TEST_CASE("a full disk is named, before and during a write") {
  const TemporaryFolder folder;
  CHECK(contains(error_of([&] { require_disk_space(folder.path(), UINT64_MAX, "packing"); }), "packing needs"));
  CHECK(contains(error_of([] { File("/dev/full", O_WRONLY).write_at(0, bytes_of("x")); }), "free some space"));
}

TEST_CASE("invalid UTF-8 is refused with its origin, line and offset") {
  for (const char* text : {"\né\xFF", "\né\xC3", "\né\xED\xA0\x80", "\né\xC0\x80", "\né\xF4\x90\x80\x80"}) {
    const std::string error = error_of([&] { require_utf8(text, "it", {.line = 5, .offset = 10}); });
    CHECK(contains(error, "it, line 6"));
    CHECK(contains(error, "byte offset 13"));
  }
  const std::string zero("a\0", 2);
  CHECK(contains(error_of([&] { require_utf8(zero, "it"); }), "0x00"));
  CHECK_NOTHROW(require_utf8(zero + "\uFFFF\U0010FFFF", "it", {.allow_zero_bytes = true}));
}

TEST_CASE("a mapped file that is written to is noticed, and one that is replaced or renamed stays whole") {
  const TemporaryFolder folder;
  const Path path = folder.path() / "model";
  write_file_atomically(path, bytes_of(std::string(100000, 'a')));
  const auto long_ago = last_write_time(path) - std::chrono::hours(1);
  last_write_time(path, long_ago);
  const MappedFile file(path);
  file.require_unchanged();
  const auto problem = [&] { return error_of([&] { file.require_unchanged(); }); };

  SUBCASE("one byte") {
    File(path, O_WRONLY).write_at(77777, bytes_of("b"));
    CHECK(contains(problem(), "model changed while it was in use"));
  }
  SUBCASE("cut short") {
    File(path, O_WRONLY).resize(10);
    CHECK(text_of(file.bytes())[99999] == '\0');
    CHECK(contains(problem(), "model changed while it was in use"));
    CHECK(contains(MappedFile::explain_crash(), "model changed while it was in use"));
  }
  SUBCASE("copied over, keeping the size and the time") {
    usleep(20000);  // a tick of the file system's clock
    File(path, O_WRONLY).write_at(0, bytes_of(std::string(100000, 'b')));
    last_write_time(path, long_ago);
    CHECK(contains(problem(), "model changed while it was in use"));
  }
  SUBCASE("new permissions, a new name, and then another file in its place") {
    usleep(20000);
    permissions(path, std::filesystem::perms::owner_read);
    rename(path, folder.path() / "other");
    CHECK(problem() == "no error");
    write_file_atomically(folder.path() / "other", bytes_of("new"));
    CHECK(problem() == "no error");
    CHECK(text_of(file.bytes())[99999] == 'a');
    CHECK(MappedFile::explain_crash() == nullptr);
  }
}

TEST_CASE("JSON may have a BOM, and its faults name the file") {
  CHECK(parse_json("\xEF\xBB\xBF{\"a\":\r\n1}", "a.json", "").at("a") == 1);
  CHECK(parse_json('"' + std::string(100, '[') + '"', "a.json", "").is_string());
  CHECK(contains(error_of([] { parse_json("{", "a.json", ""); }), "a.json: invalid JSON"));
  CHECK(contains(error_of([] { parse_json(std::string(100000, '['), "a.json", ""); }), "nested more than"));
}

}  // namespace hotrow::test

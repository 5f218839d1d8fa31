#include "runtime/hub/hub.h"

#include <doctest/doctest.h>

#include "runtime/hub/checksum.h"
#include "tests/support/helpers.h"

namespace hotrow::test {

TEST_CASE("Hub names are told from paths, and cannot leave the cache") {
  for (const std::string name : {"a/b", "Owner-1/Model_2.5", "a/b@v1.0", "a/b@refs/pr/7"}) {
    CHECK_MESSAGE(is_hub_name(name), name);
  }
  for (const std::string name : {"", "model", "/a/b", "./b", "../b", "a/..", "a/", "a/b/c", "~/b", "a b/c", "a--b/c",
                                 "a/b@", "a/b@../c", "a/b@c/../d", "a/b@/c", "a/b@c?d", "a/b:Q4_K_M"}) {
    CHECK_MESSAGE(!is_hub_name(name), name);
  }
}

TEST_CASE("a checksum's length chooses between SHA-256 and the git blob hash") {
  const TemporaryFolder folder;
  const Path path = folder.path() / "file";
  const auto sha256 = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03";
  const auto git_blob = "ce013625030ba8dba906f756967f9e9ca394464a";
  write_file_atomically(path, bytes_of("hello\n"));
  CHECK(hub::matches_checksum(path, sha256));
  CHECK(hub::matches_checksum(path, git_blob));
  write_file_atomically(path, bytes_of("jello\n"));
  CHECK_FALSE(hub::matches_checksum(path, sha256));
  CHECK_FALSE(hub::matches_checksum(path, git_blob));
}

}  // namespace hotrow::test

#include "runtime/hub/hub.h"

#include <doctest/doctest.h>

#include "runtime/hub/checksum.h"
#include "runtime/hub/file_choice.h"
#include "tests/support/helpers.h"

namespace hotrow::test {
namespace {

using Names = std::vector<std::string>;

hub::FileChoice choose(const Names& files, const std::string& tag) {
  hub::Listing listing;
  for (const std::string& name : files) listing[name] = {name};
  return hub::choose_files(listing, {"a", "b", "main", tag});
}

const Names quantisations = {"README.md",
                             "Q8_0/m-7B-Q8_0-00001-of-00002.gguf",
                             "Q8_0/m-7B-Q8_0-00002-of-00002.gguf",
                             "imatrix.gguf",
                             "m-7B-BF16.gguf",
                             "m-7B-IQ4_XS.gguf",
                             "m-7B-Q4_K_M-00001-of-00001.gguf",
                             "m-7B-Q4_K_M.gguf",
                             "m-7B-Q6_K-00002-of-00002.gguf",
                             "m-7B-UD-Q4_K_M.gguf",
                             "m-7B-UD-Q4_K_XL.gguf",
                             "m-f32.q5_0.gguf",
                             "m_v2_Q5_0.gguf",
                             "mmproj-F16.gguf"};

}  // namespace

TEST_CASE("Hub names are told from paths, and cannot leave the cache") {
  for (const std::string name : {"a/b", "Owner-1/Model_2.5", "a/b@v1.0", "a/b@refs/pr/7", "a/b:Q4_K_M",
                                 "a/b@v1:c/d.gguf", "a/b:F16@refs/pr/7"}) {
    CHECK_MESSAGE(is_hub_name(name), name);
  }
  for (const std::string name :
       {"",     "model", "/a/b",          "./b",    "../b",     "a/..",       "a/",        "a/b/c",
        "~/b",  "a b/c", "a--b/c",        "a/b@",   "a/b@../c", "a/b@c/../d", "a/b@/c",    "a/b@c?d",
        "a/b:", "a:b/c", "a/b:../c.gguf", "a/b:/c", "a/b:c:d",  "a/b@c@d",    "a/b:c@d:e", "a/b:c@"}) {
    CHECK_MESSAGE(!is_hub_name(name), name);
  }
}

TEST_CASE("a tag or a file name selects one GGUF model, with all its parts") {
  CHECK(choose(quantisations, "q4_k_m").parts == Names{"m-7B-Q4_K_M.gguf"});
  CHECK(choose(quantisations, "UD-Q4_K_M").parts == Names{"m-7B-UD-Q4_K_M.gguf"});
  CHECK(choose(quantisations, "Q4_K_XL").parts == Names{"m-7B-UD-Q4_K_XL.gguf"});
  CHECK(choose(quantisations, "M_V2_Q5_0.GGUF").parts == Names{"m_v2_Q5_0.gguf"});
  for (const char* tag : {"Q8_0", "m-7B-Q8_0-00002-of-00002.gguf", "Q8_0/m-7B-Q8_0-00001-of-00002.gguf"}) {
    CHECK(choose(quantisations, tag).parts == Names{quantisations[1], quantisations[2]});
  }
  CHECK(choose({"model.gguf", "mmproj.gguf"}, "").parts == Names{"model.gguf"});
}

TEST_CASE("a tag that selects no GGUF model, or several, is refused with the choices") {
  const auto error = [](const Names& files, const char* tag) { return error_of([&] { choose(files, tag); }); };
  for (const char* tag : {"Q4_K", "Q4_XS", "F16", "F32", "imatrix.gguf", ""}) {
    CHECK_MESSAGE(contains(error(quantisations, tag), "one of Q8_0, BF16, IQ4_XS, Q4_K_M, m-7B-Q4_K_M-00001"), tag);
  }
  CHECK(error(quantisations, "Q5_0").ends_with("one of m-f32.q5_0.gguf, m_v2_Q5_0.gguf"));
  CHECK(contains(error(quantisations, "Q6_K"), "lacks m-7B-Q6_K-00001-of-00002.gguf"));
  CHECK(contains(error({"model.safetensors"}, "Q6_K"), "no GGUF models"));
  CHECK(contains(error({"../m-Q6_K.gguf"}, "Q6_K"), "not a plain path"));
}

TEST_CASE("a draft beside a model is selected only by its file name") {
  for (const char* draft : {"eagle3-m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "DSpark-m-Q8_0.gguf",
                            "m-mtp-Q8_0.gguf", "m-Q8_0-EAGLE3.gguf", "MTP/m-MTP-Q8_0.gguf"}) {
    CAPTURE(draft);
    CHECK(choose({"m-Q8_0.gguf", draft}, "Q8_0").parts == Names{"m-Q8_0.gguf"});
    CHECK(choose({"m-MXFP4.gguf", draft}, "").parts == Names{"m-MXFP4.gguf"});
    CHECK(error_of([&] { choose({"m-MXFP4.gguf", draft}, "Q8_0"); }).ends_with("one of MXFP4"));
    CHECK(choose({"m-Q8_0.gguf", draft}, draft).parts == Names{draft});
  }
  CHECK(choose({"m-Q8_0.gguf", "m-MTP-Q4_K_M.gguf"}, "Q4_K_M").parts == Names{"m-MTP-Q4_K_M.gguf"});
  CHECK(choose({"m-mtp-Q4_0.gguf", "mtp-m-Q4_0.gguf"}, "").parts == Names{"m-mtp-Q4_0.gguf"});
  CHECK(contains(error_of([] { choose({"mtp-m-Q4_0.gguf"}, ""); }), "no GGUF models"));
}

TEST_CASE("only a PowerInfer model brings the activation counts beside it") {
  const Names files = {"activation/../x.pt", "activation/activation_0.pt",
                       "m.powerinfer.gguf",  "m.q4.powerinfer.gguf",
                       "m.q8_0.gguf",        "other/activation/activation_0.pt"};
  CHECK(choose(files, "Q4").activation_counts == Names{"activation/activation_0.pt"});
  CHECK(choose(files, "Q8_0").activation_counts.empty());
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

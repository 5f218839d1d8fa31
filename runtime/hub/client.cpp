#include "runtime/hub/client.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::hub {
namespace {

constexpr size_t reply_limit = 16 * MiB;
constexpr uint64_t range_limit = 1 * GiB;  // the Hub's storage refuses to send a very large file in one reply
constexpr int page_limit = 100;
constexpr int retry_limit = 5;
constexpr double first_pause_seconds = 0.5;
constexpr double longest_pause_seconds = 300;

// The number that follows the first `marker` in `text`.
std::optional<uint64_t> number_after(std::string_view marker, std::string_view text) {
  const size_t start = text.find(marker);
  if (start == std::string_view::npos) return std::nullopt;
  uint64_t number = 0;
  const auto parsed = std::from_chars(text.data() + start + marker.size(), text.data() + text.size(), number);
  return parsed.ec == std::errc{} ? std::optional(number) : std::nullopt;
}

bool is_refusal(long status) {
  return status >= 400 && status != 408 && status != 429 && status != 500 && (status < 502 || status > 504);
}

double pause_seconds(const HttpReply& reply, int failures) {
  std::optional<uint64_t> asked = number_after("", reply.header("retry-after"));
  if (!asked && reply.status == 429) asked = number_after(";t=", reply.header("ratelimit"));
  return std::min(asked ? static_cast<double>(*asked) : first_pause_seconds * (1 << (failures - 1)),
                  longest_pause_seconds);
}

std::string cause_of(const HttpReply& reply) {
  if (reply.status < 400 && !reply.failure.empty()) return reply.failure;
  return reply.has_content() ? "the reply ended early" : fmt::format("HTTP status {}", reply.status);
}

// "?QUERY" of the next page in a Link header, or nothing. Its host is ignored, so the token stays with the endpoint.
std::string next_page_query(const std::string& link) {
  const size_t relation = link.find("rel=\"next\"");
  if (relation == std::string::npos) return "";
  const size_t start = link.find('?', link.rfind('<', relation)), end = link.rfind('>', relation);
  return start < end ? link.substr(start, end - start) : "";
}

std::string escape_slashes(std::string_view text) {
  std::string escaped;
  for (const char c : text) escaped += c == '/' ? "%2F" : std::string(1, c);
  return escaped;
}

[[noreturn]] void throw_bad_reply(std::string_view url, std::string_view fault) {
  throw Error(fmt::format("{} {}", url, fault), std::string(bad_reply_fix));
}

// Where in the file a reply's body starts. A server may ignore the range and send everything.
uint64_t body_offset(const HttpReply& reply, uint64_t asked, std::string_view url) {
  if (reply.status != 206) return 0;
  if (number_after("bytes ", reply.header("content-range")) != asked) throw_bad_reply(url, "sent the wrong range");
  return asked;
}

}  // namespace

Client::Client(ModelName model, Reporter& reporter)
    : model_(std::move(model)), reporter_(reporter), settings_(network_settings()), session_(settings_) {}

std::string Client::find_commit() {
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, model_.id(), escape_slashes(model_.revision));
  return parse_commit(get_document(url).text, url);
}

Listing Client::list_files(const std::string& commit) {
  const std::string url = fmt::format("{}/api/models/{}/tree/{}", settings_.endpoint, model_.id(), commit);
  Listing files;
  std::string query = "?recursive=true";
  for (int page = 0; page < page_limit; ++page) {
    const Document document = get_document(url + query);
    files.merge(parse_listing(document.text, url));
    query = next_page_query(document.link_header);
    if (query.empty()) return files;
  }
  throw_bad_reply(url, fmt::format("has more than {} pages", page_limit));
}

void Client::download(const std::string& commit, const RemoteFile& file, const File& partial,
                      const std::function<void(uint64_t)>& on_size) {
  const std::string url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, model_.id(), commit, file.name);
  uint64_t size = partial.size(), furthest = size;
  for (int failures = 0; size < file.size;) {
    bool body_began = false;
    const auto append = [&](const HttpReply& reply, Bytes piece) {
      if (!std::exchange(body_began, true)) {
        size = body_offset(reply, size, url);
        partial.resize(size);
      }
      if (piece.size() > file.size - size) {
        partial.resize(0);
        throw_bad_reply(url, fmt::format("sent more than the {} bytes listed", file.size));
      }
      partial.write_at(size, piece);
      size += piece.size();
      on_size(size);
    };
    const std::string range = fmt::format("{}-{}", size, std::min(size + range_limit, file.size) - 1);
    const HttpReply reply = session_.get(
        {.url = url, .range = range, .stall_seconds = settings_.download_stall_seconds, .receive = append});
    if (size == file.size) return;
    // A long download may break many times: only attempts that get no further count against it.
    const bool advanced = size > furthest;
    furthest = std::max(furthest, size);
    if (advanced) failures = 0;
    const bool range_is_done = advanced && reply.status == 206 && reply.failure.empty();
    if (!range_is_done) wait_or_give_up(url, reply, ++failures);
  }
}

Client::Document Client::get_document(const std::string& url) {
  for (int failures = 1;; ++failures) {
    std::string text;
    const auto append = [&](const HttpReply&, Bytes piece) {
      text += text_of(piece);
      if (text.size() > reply_limit) throw_bad_reply(url, fmt::format("sent more than {}", format_bytes(reply_limit)));
    };
    const HttpReply reply = session_.get({.url = url, .stall_seconds = settings_.api_stall_seconds, .receive = append});
    has_answered_ = has_answered_ || reply.status != 0;
    if (reply.status == 200 && reply.failure.empty()) return {std::move(text), reply.header("link")};
    wait_or_give_up(url, reply, failures);
  }
}

void Client::wait_or_give_up(const std::string& url, const HttpReply& reply, int failures) {
  if (is_refusal(reply.status)) throw_refusal(url, reply);
  if (!has_answered_) {  // most likely there is no network, which the user should hear at once
    throw Error(fmt::format("cannot reach {} to get {}: {}", settings_.endpoint, model_.id(), cause_of(reply)),
                "check the network, HF_ENDPOINT and any proxy, or give the path of a model");
  }
  if (failures > retry_limit) {
    throw Error(fmt::format("cannot download {} after {} tries: {}", url, failures, cause_of(reply)),
                "check the network and run the command again, which resumes the download");
  }
  const double seconds = pause_seconds(reply, failures);
  reporter_.note(fmt::format("download interrupted ({}); trying again in {:g} s", cause_of(reply), seconds));
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

void Client::throw_refusal(const std::string& url, const HttpReply& reply) const {
  const std::string code = reply.header("x-error-code"), id = model_.id();
  const std::string page = fmt::format("{}/{}", settings_.endpoint, id);
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                     : "check that your token (HF_TOKEN) is valid and may read it";
  if (code == "GatedRepo") {
    throw Error(fmt::format("{} is gated", id), fmt::format("accept its terms at {}, and {}", page, token_advice));
  }
  if (code == "RevisionNotFound") {
    throw Error(fmt::format("{} has no revision {}", id, model_.revision),
                fmt::format("choose a branch, tag or commit from {}", page));
  }
  if (code != "EntryNotFound" && (reply.status == 401 || reply.status == 403 || reply.status == 404)) {
    throw Error(fmt::format("{} does not exist or is private (HTTP status {} from {})", id, reply.status, url),
                fmt::format("check the name or path; for a private or gated model, {}", token_advice));
  }
  throw_bad_reply(url, fmt::format("was refused with HTTP status {}", reply.status));
}

}  // namespace hotrow::hub

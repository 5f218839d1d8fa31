#include "runtime/hub/http.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <exception>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::hub {
namespace {

constexpr size_t header_limit = 1 * MiB;  // over a whole chain of redirects

struct Transfer {
  CURL* curl;
  const HttpGet& request;
  HttpReply reply;
  size_t header_bytes = 0;
  std::exception_ptr exception;  // must not unwind through libcurl
};

template <class Value>
void set_option(CURL* curl, CURLoption option, Value value) {
  if (const CURLcode code = curl_easy_setopt(curl, option, value); code != CURLE_OK) {
    throw Error(fmt::format("libcurl refused option {}: {}", static_cast<int>(option), curl_easy_strerror(code)),
                "install your distribution's full libcurl");
  }
}

// In both callbacks, returning anything but `size` ends the transfer.
size_t on_header(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  transfer.header_bytes += size;
  if (transfer.header_bytes > header_limit) return 0;
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) {
    transfer.reply = {};
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    std::string name(line.substr(0, colon)), value(line.substr(colon + 1));
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
    value.erase(0, value.find_first_not_of(" \t"));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    transfer.reply.headers[name] = value;
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  if (!transfer.reply.has_content()) return 0;  // an error page could be of any length
  try {
    transfer.request.receive(transfer.reply, bytes_of({data, size}));
    return size;
  } catch (...) {
    transfer.exception = std::current_exception();
    return 0;
  }
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpSession::HttpSession(const NetworkSettings& settings)
    : curl_(curl_easy_init(), curl_easy_cleanup), login_(settings.login) {
  CURL* curl = curl_.get();
  if (curl == nullptr) throw Error("libcurl could not start", "reinstall libcurl");
  set_option(curl, CURLOPT_USERAGENT, "hotrow/" HOTROW_VERSION);
  set_option(curl, CURLOPT_FOLLOWLOCATION, 1L);
  set_option(curl, CURLOPT_MAXREDIRS, 20L);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
  set_option(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
  set_option(curl, CURLOPT_PROTOCOLS, long{CURLPROTO_HTTP | CURLPROTO_HTTPS});
#endif
  set_option(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set_option(curl, CURLOPT_BUFFERSIZE, static_cast<long>(512 * KiB));
  set_option(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);  // bytes a second
  set_option(curl, CURLOPT_HEADERFUNCTION, on_header);
  set_option(curl, CURLOPT_WRITEFUNCTION, on_body);
  if (!settings.certificates.empty()) set_option(curl, CURLOPT_CAINFO, settings.certificates.c_str());
  if (!settings.token.empty()) {
    // libcurl withholds this once a redirect changes the scheme, host or port.
    set_option(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set_option(curl, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

HttpReply HttpSession::get(const HttpGet& request) {
  CURL* curl = curl_.get();
  Transfer transfer{.curl = curl, .request = request};
  std::string url = request.url;
  url.insert(url.find("://") + 3, login_);
  set_option(curl, CURLOPT_URL, url.c_str());
  set_option(curl, CURLOPT_RANGE, request.range.empty() ? nullptr : request.range.c_str());
  set_option(curl, CURLOPT_CONNECTTIMEOUT, request.stall_seconds);
  set_option(curl, CURLOPT_LOW_SPEED_TIME, request.stall_seconds);
  set_option(curl, CURLOPT_HEADERDATA, &transfer);
  set_option(curl, CURLOPT_WRITEDATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  if (transfer.exception) std::rethrow_exception(transfer.exception);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  if (code != CURLE_OK) transfer.reply.failure = curl_easy_strerror(code);
  return std::move(transfer.reply);
}

}  // namespace hotrow::hub

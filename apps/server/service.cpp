#include "apps/server/service.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>

#include "apps/api/llama_server.h"
#include "apps/api/openai.h"
#include "apps/server/api_keys.h"
#include "apps/server/chat_page.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace hotrow::app {
namespace {

using http::Refusal;

constexpr std::chrono::milliseconds disconnect_check(50);
constexpr unsigned client_left_status = 499;  // as in nginx's logs
constexpr std::string_view one_model = "/v1/models/";
constexpr double keep_alive_seconds = 10;
constexpr auto ignored_header = "X-Hotrow-Ignored";
constexpr size_t max_list_bytes = 2000;  // proxies limit the size of headers
// How a container calls its host. No site can have these names, since nobody can register under .internal.
constexpr std::string_view own_names[] = {"localhost", "host.docker.internal", "host.containers.internal"};

bool lists(const std::vector<std::string>& allowed, std::string_view name) {
  return std::any_of(allowed.begin(), allowed.end(),
                     [&](const std::string& entry) { return entry == "*" || boost::iequals(entry, name); });
}

std::string without_port(std::string_view host) {
  return std::string(host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':')));
}

// Names are the client's own text, which must stay one word in a header.
std::string list_for_header(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) {
    const std::unique_ptr<char, void (*)(void*)> encoded(
        curl_easy_escape(nullptr, name.data(), static_cast<int>(name.size())), curl_free);
    if (!encoded) throw std::bad_alloc();
    if (list.size() < max_list_bytes) list += fmt::format("{}{}", list.empty() ? "" : ", ", encoded.get());
  }
  return list;
}

// Whatever went wrong, as an error response.
Refusal current_refusal() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const Error& error) {
    return {500, explain(error)};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace

struct Service::Visit {
  http::Exchange& exchange;
  http::Headers headers;
  std::string_view endpoint = "-";      // one of ours, for the log
  std::optional<serving::Owner> owner;  // once its key is known
  unsigned status = 200;
  bool streaming = false;
  std::optional<Usage> usage;
  double started = now_seconds();
  std::optional<double> first_piece_seconds;

  void respond(std::string body, const char* type = "application/json") {
    headers.emplace_back("Content-Type", type);
    exchange.respond(status, headers, std::move(body));
  }

  void fail(const Refusal& refusal) {
    status = refusal.status;
    if (status == 429 || status == 503) headers.emplace_back("Retry-After", "1");
    respond(error_body(exchange.path(), refusal));
  }
};

Service::Service(const ServedModel& served, Access access, serving::Queue& queue, std::optional<PageSource> page)
    : served_(served),
      access_(std::move(access)),
      queue_(queue),
      page_(std::move(page)),
      started_(std::time(nullptr)) {}

// Any web page can send requests to this machine. The browser then names the page in Origin, or, if the page's own
// name has been made to resolve to this machine, gives that name as the Host.
void Service::check_source(Visit& visit) const {
  const std::string_view authority = visit.exchange.header("Host").value_or("");
  const std::string host = without_port(authority);
  const auto is_host = [&](std::string_view name) { return boost::iequals(host, name); };
  const bool is_named = std::ranges::any_of(own_names, is_host) || http::is_ip_address(host) ||
                        std::ranges::any_of(access_.hosts, is_host);
  if (!is_named && !lists(access_.hosts, host)) {
    throw Refusal(403, fmt::format("the Host \"{:.200}\" is not allowed; start the server with --allow-host", host));
  }
  const auto origin = visit.exchange.header("Origin");
  if (!origin) return;
  // The server's own page. With any Host allowed, a rebound name would look the same.
  if (page_ && is_named && origin->ends_with(fmt::format("://{}", authority))) return;
  if (!lists(access_.origins, *origin)) {
    throw Refusal(403,
                  fmt::format("the Origin \"{:.200}\" is not allowed; start the server with --allow-origin", *origin));
  }
  visit.headers = {{"Access-Control-Allow-Origin", std::string(*origin)},
                   {"Vary", "Origin"},
                   {"Access-Control-Expose-Headers", ignored_header}};
}

void Service::check_key(Visit& visit) const {
  const std::string_view scheme = "Bearer ", given = visit.exchange.header("Authorization").value_or("");
  if (access_.keys.empty()) return;
  if (boost::istarts_with(given, scheme)) visit.owner = find_key(access_.keys, given.substr(scheme.size()));
  if (const auto key = visit.exchange.header("X-Api-Key"); key && !visit.owner)
    visit.owner = find_key(access_.keys, *key);
  if (visit.owner) return;
  visit.headers.emplace_back("WWW-Authenticate", "Bearer");
  throw Refusal(401, "the API key is missing or wrong; send the header Authorization: Bearer KEY", "",
                "invalid_api_key");
}

void Service::route(Visit& visit) {
  http::Exchange& exchange = visit.exchange;
  check_source(visit);
  if (exchange.method() == "OPTIONS") {  // a browser's preflight, which carries no key
    visit.headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    visit.headers.emplace_back("Access-Control-Allow-Headers",
                               exchange.header("Access-Control-Request-Headers").value_or("*"));
    return exchange.respond(visit.status = 204, visit.headers, "");
  }
  const auto require = [&](std::string_view method) {
    const bool is_open =
        visit.endpoint.ends_with("/health") || visit.endpoint == "/";  // the page asks for a key itself
    if (!is_open) check_key(visit);
    if (exchange.method() == method || (exchange.method() == "HEAD" && method == "GET")) return;
    visit.headers.emplace_back("Allow", method);
    throw Refusal(405, fmt::format("{} takes {} requests", visit.endpoint, method));
  };
  const auto is = [&](std::string_view method, std::string_view endpoint) {
    if (endpoint == one_model ? !exchange.path().starts_with(endpoint) : exchange.path() != endpoint) return false;
    visit.endpoint = endpoint;
    require(method);
    return true;
  };
  if (is("GET", "/health") || is("GET", "/v1/health")) return visit.respond(R"({"status":"ok"})");
  if (const Endpoint* endpoint = find_endpoint(exchange.path())) {
    visit.endpoint = endpoint->path;
    require("POST");
    return answer(visit, *endpoint);
  }
  if (is("GET", "/metrics")) return visit.respond(metrics(visit), "text/plain; version=0.0.4");
  if (is("GET", "/v1/models") || is("GET", "/models")) return visit.respond(model_list_body(served_.name, started_));
  if (is("GET", one_model)) return visit.respond(model_body(served_.name, started_));
  if (is("GET", "/props")) return visit.respond(props_body(served_));
  if (page_ && is("GET", "/")) {
    visit.headers.emplace_back("Content-Security-Policy", "frame-ancestors 'none'");  // the rest is in the page
    return visit.respond(chat_page(), "text/html; charset=utf-8");
  }
  if (page_ && is("GET", "/activity")) {
    visit.headers.emplace_back("Cache-Control", "no-store");
    return visit.respond(activity_body(served_.name, page_->devices, page_->activity.view(visit.owner.value_or(0))));
  }
  std::string known;
  for (const Endpoint& endpoint : endpoints()) known += fmt::format("{}, ", endpoint.path);
  throw Refusal(404, fmt::format("there is no such endpoint; use {}/v1/models, /props, /health or /metrics", known), "",
                "unknown_url");
}

Call Service::read(Visit& visit, const Endpoint& endpoint) {
  const std::string body = visit.exchange.read_body();
  const ReadingTurns::Turn turn(reading_turns_, body.size());
  if (visit.exchange.client_left()) throw http::Disconnected();
  std::vector<std::string> ignored;
  Call call = read_call(served_, endpoint, body, ignored);
  if (!ignored.empty()) visit.headers.emplace_back(ignored_header, list_for_header(ignored));
  return call;
}

void Service::answer(Visit& visit, const Endpoint& endpoint) {
  Call call = read(visit, endpoint);
  if (!call.responder) return visit.respond(std::move(call.response));
  call.job.owner = visit.owner.value_or(0);
  const std::unique_ptr<serving::Queue::Ticket> ticket = queue_.submit(std::move(call.job));
  if (!ticket) throw Refusal(429, "the queue is full; try again, or raise --queue", "", "queue_full");
  const std::unique_ptr<Responder> responder = call.responder(ticket->job());
  if (!call.stream) {
    generate(visit, *responder, *ticket);
    return visit.respond(responder->finish());
  }
  visit.headers.insert(visit.headers.end(), {{"Content-Type", "text/event-stream"},
                                             {"Cache-Control", "no-cache"},
                                             {"X-Accel-Buffering", "no"}});  // for nginx
  visit.exchange.start_stream(visit.headers);
  visit.streaming = true;
  try {
    visit.exchange.send(responder->begin());
    generate(visit, *responder, *ticket);
    visit.exchange.send(responder->finish());
  } catch (const std::exception&) {
    const Refusal refusal = current_refusal();
    visit.status = refusal.status;
    visit.exchange.send(responder->fail(refusal));
  }
  visit.exchange.end_stream();
}

void Service::generate(Visit& visit, Responder& responder, serving::Queue::Ticket& ticket) const {
  for (double last_sent = now_seconds(); !ticket.finished();) {
    if (visit.exchange.client_left()) throw http::Disconnected();
    std::string events;
    for (const Piece& piece : ticket.collect(disconnect_check)) {
      if (!visit.first_piece_seconds) visit.first_piece_seconds = now_seconds() - visit.started;
      events += responder.add(piece);
    }
    if (!visit.streaming || (events.empty() && now_seconds() - last_sent < keep_alive_seconds)) continue;
    visit.exchange.send(events.empty() ? responder.keep_alive() : events);
    last_sent = now_seconds();
  }
  visit.usage = responder.usage();
}

void Service::handle(http::Exchange& exchange) {
  Visit visit{exchange};
  try {
    try {
      route(visit);
    } catch (const std::exception&) {
      visit.fail(current_refusal());
    }
  } catch (const http::Disconnected&) {
    visit.status = client_left_status;
    record(visit);
    throw;
  }
  record(visit);
}

void Service::refuse(http::Exchange& exchange, const Refusal& refusal) {
  Visit visit{.exchange = exchange, .status = refusal.status};
  record(visit);
  visit.fail(refusal);
}

void Service::record(const Visit& visit) {
  {
    const std::lock_guard lock(counts_mutex_);
    const auto add_to = [&](Counts& counts) {
      ++counts.responses[visit.status];
      counts.first_pieces += static_cast<uint64_t>(visit.first_piece_seconds.has_value());
      counts.first_piece_seconds += visit.first_piece_seconds.value_or(0);
    };
    add_to(counts_[std::nullopt]);
    if (visit.owner) add_to(counts_[visit.owner]);
  }
  if (visit.status == 200 &&
      (visit.endpoint.ends_with("/health") || visit.endpoint == "/metrics" || visit.endpoint == "/activity"))
    return;
  std::string line = fmt::format("{} {} {:.3f} s", visit.status, visit.endpoint, now_seconds() - visit.started);
  if (const auto& usage = visit.usage) {
    line += fmt::format("; prompt {} tokens ({} cached), answer {}", usage->prompt_tokens, usage->cached_tokens,
                        usage->answer_tokens);
  }
  std::fprintf(stderr, "%s\n", line.c_str());
}

// Counters that included other keys would give away the lengths of their prompts and answers.
std::string Service::metrics(const Visit& visit) {
  const bool sees_all = access_.keys.size() <= 1 || find_key(access_.metrics_keys, access_.keys[*visit.owner]);
  const std::optional<serving::Owner> owner = sees_all ? std::nullopt : visit.owner;
  std::string text;
  const auto declare = [&](std::string_view name, const char* type, const char* help) {
    text += fmt::format("# HELP hotrow_{0} {1}\n# TYPE hotrow_{0} {2}\n", name, help, type);
  };
  const auto add = [&](std::string_view name, auto value, const char* help) {
    declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("hotrow_{} {}\n", name, value);
  };
  const serving::Statistics now = queue_.statistics(owner);
  add("answers_running", now.running, "Answers that hold a slot.");
  add("answers_waiting", now.waiting, "Answers that wait for a slot.");
  add("requests_abandoned_total", now.abandoned_jobs, "Requests whose client left before the end.");
  add("answers_suspended_total", now.suspensions, "Times that an answer gave its slot to another request.");
  add("prefilled_tokens_total", now.prefilled_tokens, "Prompt tokens that were computed.");
  add("cached_tokens_total", now.cached_tokens, "Prompt tokens that were reused.");
  add("sampled_tokens_total", now.sampled_tokens, "Tokens sampled.");
  add("decoded_tokens_total", now.decoded_tokens, "Tokens in decode batches.");
  add("draft_tokens_total", now.draft_tokens, "Draft tokens among those.");
  add("accepted_tokens_total", now.accepted_tokens, "Draft tokens that were accepted.");
  add("decode_batches_total", now.decode_batches, "Decode batches.");
  add("prefill_seconds_total", now.prefill_seconds, "Time spent on prompts.");
  add("decode_seconds_total", now.decode_seconds, "Time spent on decode batches.");

  const std::lock_guard lock(counts_mutex_);
  const Counts& counts = counts_[owner];
  declare("first_token_seconds", "summary", "Time from a request to its first text.");
  text += fmt::format("hotrow_first_token_seconds_sum {}\nhotrow_first_token_seconds_count {}\n",
                      counts.first_piece_seconds, counts.first_pieces);
  declare("responses_total", "counter", "Responses by status. 499 is a client that left.");
  for (const auto& [status, count] : counts.responses) {
    text += fmt::format("hotrow_responses_total{{status=\"{}\"}} {}\n", status, count);
  }
  return text;
}

}  // namespace hotrow::app

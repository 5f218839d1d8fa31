#include <fmt/core.h>
#include <malloc.h>

#include <atomic>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <csignal>
#include <future>

#include "apps/cli/commands.h"
#include "apps/cli/sampling_flags.h"
#include "apps/server/api_keys.h"
#include "apps/server/service.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "scheduler/serving/batcher.h"

namespace hotrow::app {
namespace {

struct Settings {
  std::optional<std::string> host = "127.0.0.1";
  uint16_t port = 8080;
  size_t queue = 64;
  http::Limits limits;
  std::optional<std::string> aliases, chat_template, hosts, origins, key, key_file, metrics_key_file;
  OrderedJson template_variables = OrderedJson::object();
  std::optional<Pooling> pooling;
  int64_t max_tokens = -1;
  bool no_page = false;
};

void add_flags(Flags& flags, Settings& settings, EngineRequest& request) {
  flags.add("host", "ADDRESS", settings.host, "to listen on (default 127.0.0.1: only this machine can connect)");
  flags.add_number("port", settings.port, 0, 65535, "default 8080; 0 picks a free one");
  flags.add_number("parallel", request.sequences, 1, 64, "answers at once, each with a context of -c (default 4)");
  flags.add_number("queue", settings.queue, 0, 1 << 16, "requests that may wait; further ones get 429 (default 64)");
  flags.add("alias,a", "NAMES", settings.aliases,
            "the name to list the model by, or the first of several; clients may send any");
  flags.add_number("n-predict,n", settings.max_tokens, -1, 1 << 30,
                   "the most tokens in an answer, unless its request says (default -1: no limit)");
  flags.add_template_variables(settings.template_variables);
  const auto store_pooling = [&settings](const std::string& text) {
    if (text != "last" && text != "mean")
      throw UsageError(fmt::format("--pooling {} is not supported", text), "use last or mean");
    settings.pooling = text == "last" ? Pooling::last : Pooling::mean;
  };
  flags.add("pooling", "NAME", store_pooling,
            "last or mean: how /v1/embeddings pools a text (default: the model's rule)");
  flags.add("no-webui", settings.no_page, "serve no page at /");
  flags.add("chat-template", "FILE", settings.chat_template,
            "a Jinja template in place of the model's own, or the name of another that it has");
  flags.add("api-key", "KEYS", settings.key,
            "require one of these keys, separated by commas (default: $HOTROW_API_KEY, if set)");
  flags.add("api-key-file", "FILE", settings.key_file,
            "require one of the keys in this file, one on each line; # starts a comment");
  flags.add("metrics-key-file", "FILE", settings.metrics_key_file,
            "further keys, to which /metrics shows the figures of all keys");
  flags.add("allow-host", "NAMES", settings.hosts,
            "Host names to accept beside localhost and IP addresses, separated by commas; * is any");
  flags.add("allow-origin", "ORIGINS", settings.origins,
            "web pages that may call the server, such as http://localhost:3000 (default: none); * is any");
  flags.add_number("max-body", settings.limits.body_bytes, KiB, GiB, "bytes in a request (default 4194304)");
  flags.add_number("max-connections", settings.limits.connections, 1, 1 << 16, "default 256");
  flags.add_number("timeout", settings.limits.seconds, 0.1, 86400,
                   "seconds for a request to arrive, and for a client to take each write (default 30)");
}

std::vector<std::string> split_list(const std::optional<std::string>& text) {
  std::vector<std::string> items;
  if (text) boost::split(items, *text, boost::is_any_of(","));
  for (std::string& item : items) boost::trim(item);
  std::erase(items, "");
  return items;
}

Access read_access(const Settings& settings) {
  Access access{split_list(settings.hosts), split_list(settings.origins)};
  for (const std::string& host : access.hosts) {
    if (host.find_first_of(":/") == std::string::npos) continue;
    throw UsageError(fmt::format("--allow-host cannot be \"{}\"", host), "give a name without a scheme or a port");
  }
  access.hosts.push_back(*settings.host);
  for (std::string& origin : access.origins) {
    if (origin.ends_with('/')) origin.pop_back();
    if (origin == "*" || origin.find("://") != std::string::npos) continue;
    throw UsageError(fmt::format("--allow-origin cannot be \"{}\"", origin), "give one such as http://localhost:3000");
  }
  const auto add_file = [&](const std::string& path) {
    std::vector<std::string> keys = keys_in_file(path, read_prompt(path));
    access.keys.insert(access.keys.end(), keys.begin(), keys.end());
    return keys;
  };
  if (settings.key) access.keys = keys_in_list("--api-key", *settings.key);
  if (settings.key_file) add_file(*settings.key_file);
  const char* inherited = std::getenv("HOTROW_API_KEY");
  if (access.keys.empty() && inherited != nullptr) access.keys = keys_in_list("HOTROW_API_KEY", inherited);
  if (settings.metrics_key_file) {
    if (access.keys.empty()) {
      throw UsageError("--metrics-key-file needs API keys",
                       "add --api-key-file; without keys, /metrics is open to all");
    }
    access.metrics_keys = add_file(*settings.metrics_key_file);
  }
  return access;
}

template <class Step>
void open_port(const Settings& settings, Step step) {
  try {
    step();
  } catch (const std::system_error& error) {
    throw Error(fmt::format("cannot listen on {} port {}: {}", *settings.host, settings.port, error.code().message()),
                "give another --port, or a --host that is an address of this machine");
  }
}

// A model whose own template is missing or unreadable still serves the endpoints that need none.
void load_chat_template(const Settings& settings, const Engine& engine, ServedModel& served,
                        TerminalReporter& reporter) {
  try {
    served.chat.emplace(engine.model(), engine.tokenizer(), settings.chat_template.value_or(""));
    reporter.show({{"tools", served.chat->describe_tools()}});
  } catch (const Error& error) {
    if (settings.chat_template) throw;
    reporter.note(fmt::format("chat is off: {}; fix: {}", error.what(), error.fix()));
    served.why_no_chat =
        "this model has no usable chat template; use /v1/completions, or start the server with "
        "--chat-template";
  }
}

std::vector<ReportLine> device_lines(const Engine& engine) {
  std::vector<ReportLine> lines = engine.report();
  std::erase_if(lines, [](const ReportLine& line) {
    return line.topic != "cpu" && line.topic != "gpu" && line.topic != "split" && line.topic != "kernels";
  });
  return lines;
}

// While it lives, SIGTERM and SIGINT stop the server. A second signal ends the program.
class StopSignals {
 public:
  explicit StopSignals(const http::Server& server) {
    server_ = &server;
    set([](int /*signal*/) {
      set(SIG_DFL);
      server_.load()->stop();
    });
  }
  StopSignals(const StopSignals&) = delete;
  ~StopSignals() { set(SIG_DFL); }

 private:
  static void set(void (*action)(int)) {
    for (const int signal : {SIGTERM, SIGINT}) std::signal(signal, action);
  }
  static inline std::atomic<const http::Server*> server_;
};

// The model runs on this thread, which owns the team and the GPU.
void serve(http::Server& server, Service& service, serving::Batcher& batcher, serving::Queue& queue) {
  const auto stopped = std::make_exception_ptr(http::Refusal(503, "the server is stopping"));
  std::future<void> listener = std::async(std::launch::async, [&] {
    try {
      server.serve(service);
    } catch (...) {
      queue.close(stopped);
      throw;
    }
    queue.close(stopped);
  });
  try {
    batcher.run();
  } catch (...) {
    server.stop();
    throw;  // once the listener has sent the waiting clients their errors
  }
  listener.get();
}

}  // namespace

void serve_command(Flags& flags, Arguments arguments, TerminalReporter& reporter) {
  EngineRequest request{.sequences = 4};
  request.devices.many_clients = true;
  Settings settings;
  add_flags(flags, settings, request);
  flags.add_generating_engine(request);
  SamplingFlags sampling(flags);
  if (!flags.parse(arguments)) return;
  if (settings.host->empty()) throw UsageError("--host is empty", "give an address, such as 127.0.0.1");
  Access access = read_access(settings);
  std::signal(SIGPIPE, SIG_IGN);  // the log's reader may go away

  std::optional<http::Server> server;
  open_port(settings, [&] { server.emplace(*settings.host, settings.port, settings.limits); });  // before a long load
  Engine engine(request, reporter);
  reporter.show(engine.report());
  reporter.show({sampling.resolve(engine)});
  const TokenRules rules(engine.model(), engine.tokenizer());
  const std::vector<std::string> aliases = split_list(settings.aliases);
  ServedModel served{.rules = rules,
                     .context = engine.backend().context(),
                     .slots = request.sequences,
                     .name = aliases.empty() ? engine.model().name : aliases.front(),
                     .template_variables = settings.template_variables,
                     .pooling = settings.pooling ? settings.pooling : read_pooling(engine.model()),
                     .sampling = sampling.options(),
                     .max_tokens = static_cast<size_t>(settings.max_tokens),
                     .has_repeat_penalty = sampling.has_repeat_penalty(),
                     .seeded = sampling.seeded()};
  if (served.pooling && engine.model().config.streams.count > 1)
    throw UsageError("a model with several residual streams gives no embeddings", "leave out --pooling");
  load_chat_template(settings, engine, served, reporter);
  if (access.keys.empty() && !server->on_loopback()) {
    reporter.note("warning: anybody who can reach this address can use the model; --api-key restricts that");
  }

  // By default this threshold rises with each large block that is freed, and every thread's heap then keeps its own.
  mallopt(M_MMAP_THRESHOLD, 128 * KiB);
  serving::Queue queue(request.sequences + settings.queue);
  serving::Activity activity(engine.model(), engine.devices(), access.keys.size() <= 1);
  // An MTP head would take the final states for itself.
  Backend& backend = served.pooling ? engine.plain_backend() : engine.backend();
  const Speculation speculation = served.pooling ? engine.lookup_speculation() : engine.speculation();
  serving::Batcher batcher(backend, rules, speculation, queue, &activity, engine.model().config.has_router());
  const PageSource page{activity, device_lines(engine)};
  Service service(served, std::move(access), queue, settings.no_page ? std::nullopt : std::optional(page));
  const StopSignals signals(*server);
  open_port(settings, [&] { server->listen(); });
  reporter.note(fmt::format("serving {} at {}", served.name, server->url()));
  serve(*server, service, batcher, queue);
}

}  // namespace hotrow::app

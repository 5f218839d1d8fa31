#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// HTTP/1.1, with a thread for each connection. Boost.Beast is slow to compile, so it stays in http.cpp, and neither
// file includes another header of ours.
namespace hotrow::app::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

constexpr size_t max_header_bytes = 32 << 10;

struct Limits {
  size_t body_bytes = 4 << 20;
  size_t connections = 256;
  double seconds = 30;  // for a whole request to arrive, for each write to leave, and between requests
};

// A request that gets an error status. `parameter` and `code` are for OpenAI's error object.
struct Refusal : std::runtime_error {
  Refusal(unsigned http_status, const std::string& message, std::string of_parameter = {}, std::string error_code = {})
      : std::runtime_error(message),
        status(http_status),
        parameter(std::move(of_parameter)),
        code(std::move(error_code)) {}
  unsigned status;
  std::string parameter;
  std::string code;
};

// The client has gone, or has stopped reading. Reading and writing throw it.
struct Disconnected {};

// One request, whose body has not been read yet, and its response.
class Exchange {
 public:
  virtual std::string_view method() const = 0;
  virtual std::string_view path() const = 0;  // without the query
  virtual std::optional<std::string_view> header(const char* name) const = 0;
  // Throws a Refusal if it is malformed, too large or too slow.
  virtual std::string read_body() = 0;
  virtual bool client_left() = 0;

  virtual void respond(unsigned status, const Headers& headers, std::string body) = 0;
  // A response with the status 200, in parts.
  virtual void start_stream(const Headers& headers) = 0;
  virtual void send(std::string_view part) = 0;
  virtual void end_stream() = 0;

 protected:
  ~Exchange() = default;
};

// Called from many threads at once.
class Handler {
 public:
  virtual void handle(Exchange& exchange) = 0;
  // Answers a request whose head was refused, or a connection past the limit.
  virtual void refuse(Exchange& exchange, const Refusal& refusal) = 0;

 protected:
  ~Handler() = default;
};

class Server {
 public:
  // Takes the address. This and listen() throw std::system_error.
  Server(const std::string& host, uint16_t port, const Limits& limits);
  ~Server();

  std::string url() const;
  bool on_loopback() const;

  void listen();
  // Returns after stop(), once the requests under way have been answered.
  void serve(Handler& handler);
  // Safe in a signal handler.
  void stop() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

bool is_ip_address(const std::string& text);

}  // namespace hotrow::app::http

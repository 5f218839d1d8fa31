#include "apps/http/http.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <deque>
#include <list>
#include <sstream>
#include <thread>

namespace hotrow::app::http {
namespace {

namespace asio = boost::asio;
namespace wire = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

// Closing a socket with unread data resets it, and the client may then lose the response.
constexpr double linger_seconds = 2;
constexpr size_t max_lingering = 64;
constexpr double refusal_seconds = 0.01;          // for the write that tells a client that there is no room for it
constexpr std::chrono::seconds stalled_write(1);  // a client that takes longer over a write is not reading

std::string_view view(boost::beast::string_view text) { return {text.data(), text.size()}; }

void check(const error_code& error) {
  if (error) throw std::system_error(error);
}

// A socket whose blocking calls end at a deadline, which Asio's own cannot.
class TimedSocket {
 public:
  explicit TimedSocket(tcp::socket socket) : socket_(std::move(socket)) {
    error_code ignored;
    std::ignore = socket_.non_blocking(true, ignored);
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    // The system's would grow to megabytes, and hide a client that has stopped reading.
    std::ignore = socket_.set_option(tcp::socket::send_buffer_size(128 << 10), ignored);
  }

  void allow(double seconds) {
    deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  // False at the deadline, or if only the descriptor `other` became readable.
  bool wait(short events, int other = -1) {
    pollfd watched[] = {{socket_.native_handle(), events, 0}, {other, POLLIN, 0}};
    for (;;) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now()).count();
      if (left <= 0) return false;
      if (poll(watched, 2, static_cast<int>(left)) > 0) return watched[0].revents != 0;
    }
  }

  bool peer_closed() {
    pollfd watched{socket_.native_handle(), POLLRDHUP, 0};
    return poll(&watched, 1, 0) > 0;
  }

  // SHUT_RD, SHUT_WR or SHUT_RDWR. Safe from any thread, and ends a wait for that direction.
  void shut_down(int direction) { shutdown(socket_.native_handle(), direction); }

  template <class Buffers>
  size_t read_some(const Buffers& buffers, error_code& error) {
    return transfer(POLLIN, error, [&] { return socket_.read_some(buffers, error); });
  }
  template <class Buffers>
  size_t write_some(const Buffers& buffers, error_code& error) {
    return transfer(POLLOUT, error, [&] { return socket_.write_some(buffers, error); });
  }
  template <class Buffers>
  size_t read_some(const Buffers& buffers);  // Beast's stream concept asks for it

 private:
  template <class Attempt>
  size_t transfer(short events, error_code& error, Attempt attempt) {
    while (wait(events)) {
      const size_t bytes = attempt();
      if (error != asio::error::would_block && error != asio::error::interrupted) return bytes;
    }
    error = asio::error::timed_out;
    return 0;
  }

  tcp::socket socket_;
  Clock::time_point deadline_;
};

class Connection final : public Exchange {
 public:
  Connection(tcp::socket socket, const Limits& limits, const std::atomic<bool>& stopping)
      : socket_(std::move(socket)), limits_(limits), stopping_(stopping) {}

  void serve(Handler& handler, int stop_event) {
    for (bool first = true; first || keep_alive_; first = false) {
      socket_.allow(limits_.seconds);
      if (buffer_.size() == 0 && !socket_.wait(POLLIN, stop_event)) return;
      if (evicted() && !first) return;  // clients expect that of a connection that they have left idle
      try {
        read_head();
      } catch (const Refusal& refusal) {
        handler.refuse(*this, refusal);
        break;
      }
      handler.handle(*this);
      set_waiting_since(Clock::now());
    }
    socket_.shut_down(SHUT_WR);
    socket_.allow(linger_seconds);
    char unread[16 << 10];
    for (error_code error; !error && !evicted();) socket_.read_some(asio::buffer(unread), error);
  }

  void turn_away(Handler& handler) {
    waiting_since_ = evicted_mark;
    handler.refuse(*this, no_room());
    socket_.shut_down(SHUT_WR);
  }

  void close() { socket_.shut_down(SHUT_RDWR); }

  // These three are for the listener's thread. While it is the server's move, the time lies in the future.
  Clock::time_point waiting_since() const { return waiting_since_; }
  bool evicted() const { return waiting_since() == evicted_mark; }
  // Ends the connection if it is waiting for its client. A request that has not arrived whole gets 503.
  bool evict() {
    Clock::time_point since = waiting_since_;
    if (since > Clock::now() || !waiting_since_.compare_exchange_strong(since, evicted_mark)) return false;
    socket_.shut_down(writing_ ? SHUT_RDWR : SHUT_RD);
    return true;
  }

  std::string_view method() const override { return view(head_.method_string()); }
  std::string_view path() const override { return view(head_.target()).substr(0, head_.target().find('?')); }
  std::optional<std::string_view> header(const char* name) const override {
    const auto found = head_.find(name);
    return found == head_.end() ? std::nullopt : std::optional(view(found->value()));
  }

  std::string read_body() override {
    if (!parser_->is_done() && boost::beast::iequals(head_[wire::field::expect], "100-continue")) {
      write(asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")));
    }
    while (!parser_->is_done()) read_some();
    return std::move(parser_->get().body());
  }

  bool client_left() override { return socket_.peer_closed(); }

  void respond(unsigned status, const Headers& headers, std::string body) override {
    wire::response<wire::string_body> response = start(status, headers, true);
    if (status != 204) response.content_length(body.size());
    write_head(response, head_.method() == wire::verb::head ? "" : body);
  }

  void start_stream(const Headers& headers) override {
    wire::response<wire::string_body> response = start(200, headers, chunks());
    response.chunked(chunks());
    write_head(response, "");
  }
  void send(std::string_view part) override {
    if (part.empty()) return;
    chunks() ? write(wire::make_chunk(asio::buffer(part))) : write(asio::buffer(part));
  }
  void end_stream() override {
    if (chunks()) write(wire::make_chunk_last());
  }

 private:
  static constexpr Clock::time_point evicted_mark = Clock::time_point::min();

  // An eviction is final.
  void set_waiting_since(Clock::time_point time) {
    for (Clock::time_point old = waiting_since_; old != evicted_mark;) {
      if (waiting_since_.compare_exchange_weak(old, time)) return;
    }
  }

  Refusal no_room() const {
    return {503, "the server has its limit of " + std::to_string(limits_.connections) +
                     " connections open; try again, or raise --max-connections"};
  }

  bool chunks() const { return head_.version() >= 11; }

  void read_head() {
    head_ = {};
    keep_alive_ = false;
    socket_.allow(limits_.seconds);
    parser_.emplace();
    parser_->header_limit(max_header_bytes);
    parser_->body_limit(limits_.body_bytes);
    // Beast's limit is for each piece of a head that arrives in pieces.
    for (size_t bytes = 0; !parser_->is_header_done();) {
      bytes += read_some();
      if (bytes > max_header_bytes) refuse(wire::error::header_limit);
    }
    if (parser_->get().count(wire::field::host) > 1 ||
        (parser_->get().count(wire::field::transfer_encoding) > 0 && !parser_->chunked())) {
      throw Refusal(400, "malformed HTTP: a second Host, or a Transfer-Encoding other than chunked");
    }
    head_ = parser_->get().base();  // a copy, since the parser adds a chunked body's trailers to its own
    keep_alive_ = parser_->keep_alive();
  }

  size_t read_some() {
    error_code error;
    const size_t bytes = wire::read_some(socket_, buffer_, *parser_, error);
    if (!error && parser_->is_done()) set_waiting_since(Clock::time_point::max());
    if (evicted()) throw no_room();
    if (error) refuse(error);
    return bytes;
  }

  [[noreturn]] void refuse(const error_code& error) const {
    if (error == asio::error::timed_out) throw Refusal(408, "the request arrived too slowly; --timeout sets the limit");
    if (error == wire::error::body_limit) {
      throw Refusal(413, "the body is over the limit of " + std::to_string(limits_.body_bytes) +
                             " bytes; send less, or raise --max-body");
    }
    if (error == wire::error::header_limit || error == wire::error::buffer_overflow) {
      throw Refusal(431, "the headers are over the limit of " + std::to_string(max_header_bytes) + " bytes");
    }
    const bool ended = error == wire::error::end_of_stream || error == wire::error::partial_message;
    if (ended || error.category() != error_code(wire::error::bad_method).category()) throw Disconnected();
    throw Refusal(400, "malformed HTTP: " + error.message());
  }

  wire::response<wire::string_body> start(unsigned status, const Headers& headers, bool delimited) {
    keep_alive_ = keep_alive_ && delimited && parser_->is_done() && !stopping_ && !evicted();
    wire::response<wire::string_body> response;
    response.version(chunks() ? 11 : 10);
    response.result(status);
    response.keep_alive(keep_alive_);
    for (const auto& [name, value] : headers) response.set(name, value);
    return response;
  }

  void write_head(const wire::response<wire::string_body>& response, std::string_view body) {
    wire::fields::writer head(response.base(), response.version(), response.result_int());
    write(asio::buffer(boost::beast::buffers_to_string(head.get()).append(body)));
  }

  template <class Buffers>
  void write(const Buffers& buffers) {
    const Clock::time_point before = waiting_since_;
    set_waiting_since(Clock::now() + stalled_write);
    writing_ = true;
    socket_.allow(evicted() ? refusal_seconds : limits_.seconds);
    error_code error;
    asio::write(socket_, buffers, error);
    writing_ = false;
    set_waiting_since(before);
    if (error) throw Disconnected();
  }

  TimedSocket socket_;
  const Limits& limits_;
  const std::atomic<bool>& stopping_;
  boost::beast::flat_buffer buffer_{2 * max_header_bytes};
  std::optional<wire::request_parser<wire::string_body>> parser_;
  wire::request_header<> head_;
  bool keep_alive_ = false;
  std::atomic<Clock::time_point> waiting_since_ = Clock::now();  // for the client: to send, or to read
  std::atomic<bool> writing_ = false;
};

struct Worker {
  Worker(tcp::socket socket, const Limits& limits, const std::atomic<bool>& stopping)
      : connection(std::move(socket), limits, stopping) {}

  Connection connection;
  std::atomic<bool> done = false;
  std::jthread thread;
};

// Ends the connection that has waited longest for its client. Returns false if none is waiting.
bool evict_one(std::list<Worker>& workers) {
  Connection* longest = nullptr;
  for (Worker& worker : workers) {
    Connection& connection = worker.connection;
    if (!connection.evicted() && (!longest || connection.waiting_since() < longest->waiting_since())) {
      longest = &connection;
    }
  }
  return longest != nullptr && longest->evict();
}

}  // namespace

struct Server::State {
  ~State() { close(stop_event); }

  Limits limits;
  asio::io_context context;
  tcp::acceptor acceptor{context};
  tcp::endpoint address;
  std::atomic<bool> stopping = false;
  int stop_event = eventfd(0, EFD_CLOEXEC);  // readable from stop() on
};

Server::Server(const std::string& host, uint16_t port, const Limits& limits) : state_(std::make_unique<State>()) {
  state_->limits = limits;
  error_code error;
  const auto found = tcp::resolver(state_->context).resolve(host, "", tcp::resolver::flags(), error);
  check(error);
  tcp::endpoint address = found.begin()->endpoint();
  for (const auto& entry : found) {
    if (!address.address().is_v4() && entry.endpoint().address().is_v4()) address = entry.endpoint();
  }
  address.port(port);
  tcp::acceptor& acceptor = state_->acceptor;
  check(acceptor.open(address.protocol(), error));
  check(acceptor.set_option(tcp::acceptor::reuse_address(true), error));
  check(acceptor.non_blocking(true, error));
  check(acceptor.bind(address, error));
  state_->address = acceptor.local_endpoint();
}

Server::~Server() = default;

std::string Server::url() const { return (std::ostringstream() << "http://" << state_->address).str(); }

bool Server::on_loopback() const { return state_->address.address().is_loopback(); }

void Server::listen() {
  error_code error;
  check(state_->acceptor.listen(tcp::acceptor::max_listen_connections, error));
}

void Server::stop() const {
  state_->stopping = true;
  eventfd_write(state_->stop_event, 1);
}

void Server::serve(Handler& handler) {
  State& state = *state_;
  std::list<Worker> workers;
  std::deque<Connection> turned_away;
  const auto admit = [&](tcp::socket socket) {
    const size_t open =
        std::ranges::count_if(workers, [](const Worker& worker) { return !worker.connection.evicted(); });
    if (open >= state.limits.connections && !evict_one(workers)) {
      if (turned_away.size() == max_lingering) turned_away.pop_front();
      return turned_away.emplace_back(std::move(socket), state.limits, state.stopping).turn_away(handler);
    }
    Worker& worker = workers.emplace_back(std::move(socket), state.limits, state.stopping);
    worker.thread = std::jthread([&state, &handler, &worker] {
      try {
        worker.connection.serve(handler, state.stop_event);
      } catch (...) {  // a client that left, or no memory: only this connection ends
      }
      worker.connection.close();
      worker.done = true;
    });
  };
  while (!state.stopping) {
    pollfd watched[] = {{state.acceptor.native_handle(), POLLIN, 0}, {state.stop_event, POLLIN, 0}};
    if (poll(watched, 2, static_cast<int>(1000 * linger_seconds)) == 0) turned_away.clear();
    workers.remove_if([](const Worker& worker) { return worker.done || !worker.thread.joinable(); });
    error_code error;
    tcp::socket socket = state.acceptor.accept(error);
    try {
      if (error != asio::error::would_block) check(error);
      if (!error) admit(std::move(socket));
    } catch (const Disconnected&) {
    } catch (const std::exception&) {  // out of descriptors, threads or memory, until some connections end
      evict_one(workers);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  state.acceptor.close();
}

bool is_ip_address(const std::string& text) {
  error_code error;
  asio::ip::make_address(text, error);
  return !error;
}

}  // namespace hotrow::app::http

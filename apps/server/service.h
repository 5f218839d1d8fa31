#pragma once

#include <map>
#include <mutex>

#include "apps/api/endpoints.h"
#include "apps/server/reading_turns.h"
#include "scheduler/serving/activity.h"
#include "scheduler/serving/queue.h"

namespace hotrow::app {

// Who may ask.
struct Access {
  std::vector<std::string> hosts;         // names beside localhost and IP addresses; "*" is any
  std::vector<std::string> origins;       // of web pages; "*" is any
  std::vector<std::string> keys;          // none: no key is needed
  std::vector<std::string> metrics_keys;  // those of `keys` that see the figures of all; any other sees only its own
};

// What the page at / shows beside the chat.
struct PageSource {
  serving::Activity& activity;
  std::vector<ReportLine> devices;  // the load report's lines on devices and kernels
};

// The endpoints. It logs a line for each request, with nothing in it that the client wrote.
class Service final : public http::Handler {
 public:
  // `served` and `queue` must outlive it. Without `page`, there is none.
  Service(const ServedModel& served, Access access, serving::Queue& queue, std::optional<PageSource> page);

  void handle(http::Exchange& exchange) override;
  void refuse(http::Exchange& exchange, const http::Refusal& refusal) override;

 private:
  struct Visit;
  struct Counts {
    std::map<unsigned, uint64_t> responses;  // by status
    uint64_t first_pieces = 0;
    double first_piece_seconds = 0;
  };

  void check_source(Visit& visit) const;
  void check_key(Visit& visit) const;
  void route(Visit& visit);
  Call read(Visit& visit, const Endpoint& endpoint);
  void answer(Visit& visit, const Endpoint& endpoint);
  void generate(Visit& visit, Responder& responder, serving::Queue::Ticket& ticket) const;
  std::string metrics(const Visit& visit);
  void record(const Visit& visit);

  const ServedModel& served_;
  Access access_;
  serving::Queue& queue_;
  std::optional<PageSource> page_;
  std::time_t started_;
  ReadingTurns reading_turns_;
  std::mutex counts_mutex_;
  std::map<std::optional<serving::Owner>, Counts> counts_;  // the total has no owner
};

}  // namespace hotrow::app

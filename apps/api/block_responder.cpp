#include "apps/api/block_responder.h"

#include <algorithm>
#include <utility>

namespace hotrow::app {

bool BlockResponder::has_called() const {
  return std::ranges::any_of(blocks_,
                             [](const Block& block) { return block.kind == Block::Kind::call && block.is_whole; });
}

std::string BlockResponder::open(Block block) {
  const std::string events = close();
  blocks_.push_back(std::move(block));
  is_open_ = true;
  return events + opened();
}

std::string BlockResponder::extend(const std::string& text) {
  blocks_.back().text += text;
  return text.empty() ? "" : extended(text);
}

std::string BlockResponder::close() { return std::exchange(is_open_, false) ? closed() : ""; }

std::string BlockResponder::add_text(Block::Kind kind, const std::string& text) {
  if (text.empty()) return "";
  const std::string events = is_open_ && blocks_.back().kind == kind ? "" : open({kind});
  return events + extend(text);
}

std::string BlockResponder::add_call(const CallDelta& delta) {
  std::string events =
      delta.id.empty() ? "" : open({.kind = Block::Kind::call, .id = delta.id, .name = delta.name, .is_whole = false});
  events += extend(delta.arguments);
  blocks_.back().is_whole = delta.completes;
  return delta.completes ? events + close() : events;
}

std::string BlockResponder::write(const Piece& piece) {
  std::span<const CallDelta> deltas = piece.reply.call_deltas;
  std::string events;
  if (!deltas.empty() && deltas.front().id.empty()) {  // the call under way ends before any text
    events += add_call(deltas.front());
    deltas = deltas.subspan(1);
  }
  if (shows_reasoning_) events += add_text(Block::Kind::reasoning, piece.reply.reasoning);
  events += add_text(Block::Kind::text, piece.reply.content);
  for (const CallDelta& delta : deltas) events += add_call(delta);
  if (piece.ending) events += close();
  return stream_ ? events : "";
}

}  // namespace hotrow::app

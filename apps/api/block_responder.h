#pragma once

#include "apps/api/responder.h"

namespace hotrow::app {

// For the APIs in which one answer is a list of blocks, each of which is opened, added to and closed in turn.
class BlockResponder : public Responder {
 public:
  using Responder::Responder;

 protected:
  struct Block {
    enum class Kind { reasoning, text, call };
    Kind kind;
    std::string text;      // a call's arguments
    std::string id, name;  // of a call
    bool is_whole = true;  // unless it is a call that is unfinished or malformed
  };

  // Each is about the last block, and gives its events. They are called for a whole response too.
  virtual std::string opened() = 0;
  virtual std::string extended(const std::string& text) = 0;
  virtual std::string closed() = 0;

  std::string write(const Piece& piece) final;
  size_t last_index() const { return blocks_.size() - 1; }
  bool has_called() const;

  std::vector<Block> blocks_;
  bool shows_reasoning_ = true;

 private:
  std::string add_text(Block::Kind kind, const std::string& text);
  std::string add_call(const CallDelta& delta);
  std::string open(Block block);
  std::string extend(const std::string& text);
  std::string close();

  bool is_open_ = false;
};

}  // namespace hotrow::app

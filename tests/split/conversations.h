#pragma once

#include <doctest/doctest.h>

#include "cpu/device.h"
#include "tests/split/models.h"

// What a server asks of a recurrent model.
namespace hotrow::test {

constexpr Capacity three_sequences{.context = 64, .sequences = 3};

inline Placement with_three_sequences(Placement placement) {
  placement.capacity = three_sequences;
  placement.max_batch = three_sequences.context;
  return placement;
}

// Prompts that pass snapshots, a second turn from one, a fork, and the sequences in several mixes. Returns all logits.
inline std::vector<float> logits_of_conversations(const Model& model, Backend& backend) {
  const size_t size = model.config.vocabulary;
  std::vector<float> logits;
  const auto sequence = [&](size_t index) -> SequenceState& { return backend.cache().sequence(index); };
  const auto run = [&](const std::vector<uint32_t>& sequences, Reading reading = Reading::selected) {
    append_logits(backend, size, sequences, reading, logits);
  };
  for (const size_t length : {2, 22, 29}) sequence(0).checkpoint(length);
  run(std::vector<uint32_t>(29, 0), Reading::every_row);
  run({0});
  run({0});
  REQUIRE(sequence(0).truncate(25) == 22);
  run({0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1}, Reading::every_row);
  sequence(2).fork(sequence(0), sequence(0).size());
  run({0, 2, 1});  // the first copies the state that the second then updates in place
  run({2, 1, 0});
  run({1, 0, 1, 1, 2, 0});
  REQUIRE(sequence(2).truncate(10) == 2);
  sequence(1).release();
  for (const uint32_t index : {2, 1, 0}) run({index});
  return logits;
}

inline std::vector<float> conversations_on_cpu(const Model& model) {
  cpu::Device cpu(test_team(), model, three_sequences, three_sequences.context);
  return logits_of_conversations(model, cpu);
}

}  // namespace hotrow::test

#pragma once

namespace hotrow {

// What a neuron applies to its gate.
enum class Activation { silu, relu };

}  // namespace hotrow

#pragma once

#include "scheduler/packing/survey.h"

// The file that most people would run instead of a pack: llama.cpp's Q4_K_M, made with an importance matrix.
namespace hotrow {

// Its matrices and vocabularies. Side matrices count as a pack stores them.
uint64_t baseline_bytes(const ModelConfig& config);

// Rounds the weights as that file would, and measures the KL. `reference` has been through the source's layers.
double measure_baseline_kl(cpu::Team& team, const Model& source, const Survey& survey, Passages& reference,
                           Reporter& reporter);

// Replaces a row by what that type makes of it. `importance` is for each weight. Q4_K, Q6_K or Q5_0; others leave it.
void round_with_importance(WeightType type, std::span<float> row, const float* importance);

}  // namespace hotrow

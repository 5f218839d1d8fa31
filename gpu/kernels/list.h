#pragma once

// Every kernel, as X(name, argument struct). Both are in hotrow::gpu. A kernel listed here is resolved at load,
// becomes a member of Context::kernels(), and runs on the stand-in driver.
// clang-format off
#define HOTROW_KERNELS(X) \
  X(probe_dot, ProbeArgs) \
  X(load_batch, LoadBatchArgs) \
  X(publish_input, PublishArgs) \
  X(read_memory, ReadMemoryArgs) \
  X(gather_rows_int8, GatherArgs) \
  X(quantize_coefficients, QuantizeArgs) \
  X(group_uses, GroupUsesArgs) \
  X(gemm_int8, GemmArgs) \
  X(sum_for_8_uses, GemmArgs) \
  X(sum_for_16_uses, GemmArgs) \
  X(finish_product, FinishArgs) \
  X(prepare_input, PrepareArgs) \
  X(dot_stored_int8, StoredArgs) \
  X(gemm_stored_int8, StoredArgs) \
  X(gemm_stored_mma, StoredArgs) \
  X(gemm_stored_prompt, StoredArgs) \
  X(take_host_outputs, StoredArgs) \
  X(dot_neurons_int8, NeuronArgs) \
  X(sum_neurons, NeuronArgs) \
  X(add_branch, BranchArgs) \
  X(quantize_tokens, TokenArgs) \
  X(unpack_packed, UnpackPackedArgs) \
  X(unpack_stored, UnpackStoredArgs) \
  X(gemm_tiles_int8, TileGemmArgs) \
  X(finish_tokens, FinishTokensArgs) \
  X(normalize_runs, NormArgs) \
  X(append_kv, AttentionArgs) \
  X(attend, AttentionArgs) \
  X(attend_wide, AttentionArgs) \
  X(prepare_queries, AttentionArgs) \
  X(attend_prompt, AttentionArgs) \
  X(attend_listed, AttentionArgs) \
  X(append_index_keys, IndexerArgs) \
  X(pool_index_keys, IndexerArgs) \
  X(score_blocks, IndexerArgs) \
  X(list_positions, IndexerArgs) \
  X(normalize_streams, NormalizeStreamsArgs) \
  X(mix_streams, MixStreamsArgs) \
  X(gate_ngrams, GateNgramsArgs) \
  X(convolve_delta_inputs, DeltaNetArgs) \
  X(apply_delta_rule, DeltaNetArgs) \
  X(gate_delta_outputs, DeltaNetArgs) \
  X(convolve, ConvolutionArgs) \
  X(scan_states, MambaArgs) \
  X(gate_mamba_outputs, MambaArgs) \
  X(score_experts, RouterArgs) \
  X(score_experts_for_prompt, RouterArgs) \
  X(choose_experts_by_rank, RouterArgs) \
  X(prepare_head, HeadArgs) \
  X(head_pass_int8, HeadArgs)
// clang-format on

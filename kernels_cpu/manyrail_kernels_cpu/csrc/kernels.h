// What the extension exports. Pointers, shapes and strides are checked by the Python wrappers;
// so is a cache's batch, once a step. Other indices read from tensors are checked here, and every
// thread returns false if one is out of range; sparse attention skips those instead. Strides count
// elements.
#pragma once

#include "layer.h"

namespace manyrail {

using std::int32_t;

// linear.cpp, dense.cpp, int16_gemm.cpp and quantized.cpp
Index packed_bytes(const PackedLayer* layer);
bool pack_dense(const ThreadPool& pool, const PackedLayer* layer, const void* weight);
bool pack_int16(const ThreadPool& pool, const PackedLayer* layer, const float* weight);
bool pack_quantized(const ThreadPool& pool, const PackedLayer* layer, const std::uint8_t* codes,
                    const char* scales, const char* offsets, const char* coarse_scales,
                    const char* coarse_offsets);
bool linear(const ThreadPool& pool, const PackedLayer* layer, const float* x, Index rows,
            Index x_stride, float* out);
bool batched_linear(const ThreadPool& pool, const PackedLayer* layers, Index heads, const float* x,
                    Index token_stride, Index head_stride, Index rows, float* out);
bool embed(const ThreadPool& pool, const PackedLayer* table, const int32_t* ids, Index count,
           float* out);

// routing.cpp
bool route(const ThreadPool& pool, const float* logits, Index rows, Index stride, Index experts,
           Index top_k, bool renormalize, int32_t* ids, float* weights);
bool grouped_route(const ThreadPool& pool, const float* logits, Index rows, Index stride,
                   Index experts, bool is_sigmoid, const float* bias, Index top_k, Index num_groups,
                   Index top_groups, bool renormalize, float scale, Index num_shared, int32_t* ids,
                   float* weights);

// experts.cpp
bool fused_moe(const ThreadPool& pool, const PackedLayer* gate_ups, const PackedLayer* downs,
               Index experts, const float* x, Index rows, Index x_stride, const int32_t* ids,
               const float* weights, Index top_k, float* out);

// lora.cpp
Index lora_panel_width();
bool apply_lora(const ThreadPool& pool, const float* a, const float* b, const int32_t* ranks,
                Index num_slots, Index max_rank, Index inputs, Index outputs, const float* x,
                Index rows, Index x_stride, const int32_t* slots, float* y, Index y_stride);

// rowwise.cpp
struct NormLayer;
bool norm(const ThreadPool& pool, const NormLayer* layer, const float* x, Index rows,
          Index x_stride, float* residual, Index width, float* out);
bool gated_norm(const ThreadPool& pool, const float* x, Index rows, Index x_stride,
                const float* gates, Index gate_stride, Index width, Index group_size,
                const float* weight, float eps, const ActivationFunction* function,
                bool norm_before_gate, float* out);
bool activation(const ThreadPool& pool, const float* x, Index rows, Index x_stride, Index width,
                const ActivationFunction* function, bool gated, float* out);
bool rope(const ThreadPool& pool, const int32_t* positions, Index rows, const float* table,
          Index table_rows, Index head_size, float* queries, Index query_stride, Index query_heads,
          const NormLayer* query_norm, float* keys, Index key_stride, Index key_heads,
          const NormLayer* key_norm);

// pointwise.cpp
bool multiply_rows(const ThreadPool& pool, const float* a, Index a_stride, Index a_step,
                   const float* b, Index b_stride, Index b_step, Index rows, Index width,
                   float* out);
bool add_rows(const ThreadPool& pool, const float* a, Index a_stride, Index a_step, const float* b,
              Index b_stride, Index b_step, Index rows, Index width, float* out);

// paging.cpp
bool touch_blocks(const ThreadPool& pool, char* cache, Index layers, Index num_blocks,
                  Index block_bytes, Index block_size, const int32_t* slots, Index tokens);

// attention.cpp
Index cache_panel_width();
bool write_cache(const ThreadPool& pool, void* cache, DType dtype, Index block_size, Index kv_heads,
                 Index head_size, const float* keys, Index key_stride, const float* values,
                 Index value_stride, const int32_t* slots, Index tokens);
bool attend(const ThreadPool& pool, void* cache, DType dtype, Index block_size, Index kv_heads,
            Index head_size, const float* queries, Index query_stride, Index heads, float scale,
            Index window, float soft_cap, const float* sinks, const int32_t* spans, Index top_k,
            Index span_size, const int32_t* key_ends, const int32_t* query_starts,
            const int32_t* lengths, const int32_t* block_tables, Index table_width, Index sequences,
            float* out);

// encoder_attention.cpp
bool attend_encoder(const ThreadPool& pool, const float* queries, Index query_stride,
                    Index query_head_stride, const float* keys, Index key_stride,
                    Index key_head_stride, const float* values, Index value_stride,
                    Index value_head_stride, Index tokens, Index heads, Index kv_heads,
                    Index head_size, float scale, Index max_distance, const float* bias,
                    Index bias_reach, bool allow_bfloat16, const int32_t* starts, Index sequences,
                    float* out);

// vector_cache.cpp, latent_attention.cpp and indexer.cpp
bool write_vectors(const ThreadPool& pool, void* cache, DType dtype, Index width, Index panel_width,
                   Index first_feature, Index count, const float* x, Index tokens, Index x_stride,
                   const int32_t* slots, const int32_t* query_starts, const int32_t* lengths,
                   const int32_t* block_tables, Index table_width, Index sequences,
                   Index block_size, Index span);
bool attend_latent(const ThreadPool& pool, void* cache, DType dtype, Index width, Index panel_width,
                   const float* queries, Index token_stride, Index head_stride,
                   const float* rope_queries, Index rope_token_stride, Index rope_head_stride,
                   Index heads, Index latent_size, float scale, Index window,
                   const int32_t* selection, Index top_k, const float* prior_scores,
                   const float* prior_values, const int32_t* query_starts, const int32_t* lengths,
                   const int32_t* block_tables, Index table_width, Index sequences,
                   Index block_size, Index span, float* log_sums, float* out);
bool select_spans(const ThreadPool& pool, void* cache, DType dtype, Index width, Index panel_width,
                  const float* queries, Index token_stride, Index head_stride, Index heads,
                  const float* weights, Index weight_stride, Index top_k, Index span_size,
                  Index num_local_spans, const int32_t* query_starts, const int32_t* lengths,
                  const int32_t* block_tables, Index table_width, Index sequences, Index block_size,
                  Index tokens_per_key, int32_t* out);

// causal_conv.cpp, gated_delta_rule.cpp and mamba2_scan.cpp
struct ConvLayer;
struct DeltaRuleLayer;
struct Mamba2Layer;
Index state_panel_width();
bool causal_conv(const ThreadPool& pool, float* cache, Index block_stride,
                 const int32_t* query_starts, const int32_t* sources, const int32_t* targets,
                 Index sequences, const ConvLayer* layer, const float* x, Index x_stride,
                 float* out);
bool gated_delta_rule(const ThreadPool& pool, float* cache, Index block_stride,
                      const int32_t* query_starts, const int32_t* sources, const int32_t* targets,
                      Index sequences, const DeltaRuleLayer* layer, const float* queries,
                      Index query_stride, const float* keys, Index key_stride, const float* values,
                      Index value_stride, const float* a, Index a_stride, const float* b,
                      Index b_stride, float* out);
bool mamba2_scan(const ThreadPool& pool, float* cache, Index block_stride,
                 const int32_t* query_starts, const int32_t* sources, const int32_t* targets,
                 Index sequences, const Mamba2Layer* layer, const float* x, Index x_stride,
                 const float* dt, Index dt_stride, const float* b, Index b_stride, const float* c,
                 Index c_stride, float* out);

// gated_pool.cpp
struct PoolLayer;
bool gated_pool(const ThreadPool& pool, float* cache, Index block_stride,
                const int32_t* query_starts, const int32_t* sources, const int32_t* targets,
                Index sequences, const PoolLayer* layer, const float* x, Index x_stride,
                const float* gates, Index gate_stride, const int32_t* positions, float* out);

// hyper_connection.cpp
struct HyperLayer;
bool read_streams(const ThreadPool& pool, const HyperLayer* layer, const float* streams,
                  Index tokens, float* coefficients, float* out);
bool write_streams(const ThreadPool& pool, const HyperLayer* layer, const float* streams,
                   Index tokens, const float* x, Index x_stride, const float* coefficients,
                   float* out);

// sampler.cpp
bool sample(const ThreadPool& pool, const float* logits, Index rows, Index stride, Index vocab_size,
            const float* temperature, const float* min_p, const int32_t* top_k, const float* top_p,
            const std::uint32_t* streams, const int32_t* mask_of_row,
            const std::uint32_t* mask_bits, Index masks, const int32_t* edit_rows,
            const int32_t* edit_ids, const float* bias, const float* repetition,
            const float* penalty, Index edits, int32_t* out);
bool logprobs(const ThreadPool& pool, const float* logits, Index rows, Index stride,
              Index vocab_size, const int32_t* ids, Index num_top, float* chosen, int32_t* ranks,
              int32_t* top_ids, float* top_logprobs);

inline bool all_in_range(const int32_t* ids, Index count, Index low, Index end) {
  return std::all_of(ids, ids + count, [=](int32_t id) { return low <= id && id < end; });
}

}  // namespace manyrail

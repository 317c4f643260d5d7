// Multi-head latent attention, dense and sparse. Multi-query attention is the same without the
// rotary part, and may have a window, a row for each span of tokens, and a prior.
//
// All of a token's heads read the same cached rows, as keys and as values. So the heads are the
// columns of both matmuls, one in each lane, and the rows need no layout of their own:
//
//   scores[keys][heads]   = rows[keys][latent + rope] * queries[latent + rope][heads]
//   values[latent][heads] = rows[keys][latent]^T * weights[keys][heads]
//
// As in attention.cpp, a token's keys are split into fixed segments, whose softmax states are
// merged from left to right. Each token is computed alone, so no batch can change its result.
#include "kernels.h"
#include "paged_batch.h"
#include "vector_cache.h"

namespace manyrail {
namespace {

constexpr Index kKeysPerSegment = 128;  // few enough for their widened rows to stay in L2
// A score's absolute error is its weight's relative one. Summing it in parts about halves that.
constexpr Index kPartsPerScore = 4;
// Rows are scattered, so the hardware cannot predict them. They are fetched this far ahead.
constexpr Index kPrefetchRows = 4;
// Split-KV is used when there are fewer tokens than this for each thread.
constexpr Index kTasksPerThread = 4;
// It works in rounds, whose segments' states take about this many floats.
constexpr Index kMaxStateFloats = 16 << 20;

// A view of the online-softmax states of one token's heads. Each method takes one vector of heads.
class HeadStates {
 public:
  static Index num_floats(Index heads, Index latent_size) { return heads * (latent_size + 2); }

  HeadStates(float* memory, Index heads, Index latent_size)
      : memory_(memory), heads_(heads), latent_size_(latent_size) {}

  // The weighted sums, not yet normalized, with a head's features `kCachePanel` apart.
  float* values(Index head) const { return memory_ + column_offset(head, latent_size_); }
  float* max_score(Index head) const { return memory_ + heads_ * latent_size_ + head; }
  float* sum_exp(Index head) const { return max_score(head) + heads_; }

  void clear(Index head) const {
    for (Index d = 0; d < latent_size_; ++d) store(values(head) + d * kCachePanel, Vec{});
    store(max_score(head), splat(kNoMaximum));
    store(sum_exp(head), Vec{});
  }

  // Merges in the states of the next segment.
  void merge(const HeadStates& next, Index head) const {
    const Vec new_max = max(load(max_score(head)), load(next.max_score(head)));
    const Vec old_scale = exp(load(max_score(head)) - new_max);
    const Vec next_scale = exp(load(next.max_score(head)) - new_max);
    const auto add = [&](float* total, const float* addend) {
      store(total, fma(load(addend), next_scale, load(total) * old_scale));
    };
    float* totals = values(head);
    const float* addends = next.values(head);
    const Index end = latent_size_ * kCachePanel;
    for (Index i = 0; i < end; i += kCachePanel) add(totals + i, addends + i);
    add(sum_exp(head), next.sum_exp(head));
    store(max_score(head), new_max);
  }

 private:
  float* memory_;
  Index heads_;
  Index latent_size_;
};

// One token of the step.
struct Query {
  Index sequence;
  Index token;
  Range keys;  // entries, or places in its selection

  Index num_segments() const { return ceil_div(keys.size(), kKeysPerSegment); }
};

// The result of an earlier attention, which counts as one more key.
struct Prior {
  const float* scores;  // [tokens][heads], or null for no prior
  const float* values;  // [tokens][heads][latent], or null for zeros
};

struct LatentAttention {
  VectorCache cache;
  EntryBatch batch;
  StridedHeads latent_queries;
  StridedHeads rope_queries;
  Index heads;
  Index latent_size;
  float scale;
  Index window;              // or 0 for none
  const int32_t* selection;  // [tokens][top_k], or null for dense attention
  Index top_k;
  Prior prior;
  float* log_sums;  // [tokens][heads], or null if they are not wanted
  float* out;

  Index num_panels() const { return ceil_div(heads, kCachePanel); }
  Index padded_heads() const { return num_panels() * kCachePanel; }
  Index query_floats() const { return padded_heads() * cache.width; }
  Index state_floats() const { return HeadStates::num_floats(padded_heads(), latent_size); }

  // An odd number of cache lines, or a column of the rows would compete for the same few sets.
  Index row_stride() const {
    constexpr Index kFloatsPerLine = kCacheLine / sizeof(float);
    return (ceil_div(cache.width, kFloatsPerLine) | 1) * kFloatsPerLine;
  }

  HeadStates states_at(float* memory, Index index) const {
    return {memory + index * state_floats(), padded_heads(), latent_size};
  }

  // Scales a token's queries, and transposes them into panels.
  void pack_queries(Index token, float* panels) const {
    for (Index head = 0; head < padded_heads(); ++head) {
      // Padding repeats the last head.
      const float* latent = latent_queries.at(token, std::min(head, heads - 1));
      const float* rope = rope_queries.at(token, std::min(head, heads - 1));
      float* column = panels + column_offset(head, cache.width);
      for (Index d = 0; d < latent_size; ++d) column[d * kCachePanel] = latent[d] * scale;
      for (Index d = latent_size; d < cache.width; ++d) {
        column[d * kCachePanel] = rope[d - latent_size] * scale;
      }
    }
  }

  Range keys_of(Index sequence, Index token) const {
    const Index num_visible = batch.num_entries(sequence, token);
    if (selection) return {0, std::min(top_k, num_visible)};
    return {window ? std::max<Index>(0, num_visible - window) : 0, num_visible};
  }

  // Widens a segment's rows, and returns their number. Only entries that the token can see count.
  Index gather_rows(const Query& query, Index segment, float* rows) const {
    const Index num_visible = batch.num_entries(query.sequence, query.token);
    const Index first = query.keys.first + segment * kKeysPerSegment;
    const Index end = std::min(query.keys.end, first + kKeysPerSegment);
    Index slots[kKeysPerSegment];
    Index count = 0;
    for (Index key = first; key < end; ++key) {
      const Index entry = selection ? selection[query.token * top_k + key] : key;
      if (entry < 0 || entry >= num_visible) continue;
      slots[count++] = batch.entry_slot(query.sequence, entry);
    }
    for (Index row = 0; row < count; ++row) {
      if (row + kPrefetchRows < count) cache.prefetch(slots[row + kPrefetchRows]);
      cache.read(slots[row], rows + row * row_stride());
    }
    return count;
  }

  // Replaces a vector of heads' scores with exp(score - maximum).
  static void softmax(float* scores, Index num_keys, Index head, const HeadStates& result) {
    float* column = scores + column_offset(head, num_keys);
    const Index end = num_keys * kCachePanel;
    Vec maxima = splat(kNoMaximum);
    Vec sums{};
    for (Index i = 0; i < end; i += kCachePanel) maxima = max(maxima, load(column + i));
    for (Index i = 0; i < end; i += kCachePanel) {
      const Vec weights = exp(load(column + i) - maxima);
      sums += weights;
      store(column + i, weights);
    }
    store(result.max_score(head), maxima);
    store(result.sum_exp(head), sums);
  }

  void attend_segment(const Query& query, const float* packed, Index segment,
                      const HeadStates& result) const {
    thread_local Scratch memory;
    float* rows = memory.reserve<float>(kKeysPerSegment * (row_stride() + padded_heads()));
    float* scores = rows + kKeysPerSegment * row_stride();
    const Index num_keys = gather_rows(query, segment, rows);
    const MatrixView keys{rows, num_keys, cache.width, row_stride(), 1};
    const MatrixView transposed_values{rows, latent_size, num_keys, 1, row_stride()};
    multiply_panels(keys, packed, num_panels(), scores, ceil_div(cache.width, kPartsPerScore));
    for (Index head = 0; head < padded_heads(); head += kLanes) {
      softmax(scores, num_keys, head, result);
    }
    multiply_panels(transposed_values, scores, num_panels(), result.values(0));
  }

  // Normalizes a vector of heads' merged states together with any prior, and stores them in `out`.
  void write_output(Index token, const HeadStates& total, Index first_head) const {
    const Index count = std::min(kLanes, heads - first_head);
    const Index first_row = token * heads + first_head;
    const Vec own_max = load(total.max_score(first_head));
    const Vec prior_scores =
        prior.scores ? load(prior.scores + first_row, count) : splat(-kInfinity);
    const Vec maxima = max(own_max, prior_scores);
    const Vec own_weights = exp(own_max - maxima);
    const Vec prior_weights = exp(prior_scores - maxima);
    const Vec sums = fma(load(total.sum_exp(first_head)), own_weights, prior_weights);
    for (Index lane = 0; lane < count; ++lane) {
      const Index row = first_row + lane;
      const float* values = total.values(first_head + lane);
      const float own_share = own_weights[lane] / sums[lane];
      float* target = out + row * latent_size;
      for (Index d = 0; d < latent_size; ++d) target[d] = values[d * kCachePanel] * own_share;
      if (prior.values) {
        const float* prior_values = prior.values + row * latent_size;
        const float prior_share = prior_weights[lane] / sums[lane];
        for (Index d = 0; d < latent_size; ++d) target[d] += prior_values[d] * prior_share;
      }
      if (log_sums) log_sums[row] = maxima[lane] + std::log(sums[lane]);
    }
  }

  // Each task is a whole token.
  void run_by_token(const ThreadPool& pool, const std::vector<Query>& queries) const {
    thread_local Scratch memory;
    float* packed = memory.reserve<float>(query_floats() + 2 * state_floats());
    const HeadStates total = states_at(packed + query_floats(), 0);
    const HeadStates state = states_at(packed + query_floats(), 1);
    pool.parallel_for_dynamic(queries.size(), 1, [&](Index q) {
      const Query& query = queries[q];
      pack_queries(query.token, packed);
      for (Index head = 0; head < heads; head += kLanes) total.clear(head);
      for (Index segment = 0; segment < query.num_segments(); ++segment) {
        attend_segment(query, packed, segment, state);
        for (Index head = 0; head < heads; head += kLanes) total.merge(state, head);
      }
      for (Index head = 0; head < heads; head += kLanes) write_output(query.token, total, head);
    });
  }

  // Split-KV: each task is one segment of one token, and a second pass merges them.
  void run_split_kv(const ThreadPool& pool, const std::vector<Query>& queries,
                    Index max_segments) const {
    const Index count = queries.size();
    const Index round_size =
        std::clamp<Index>(kMaxStateFloats / (count * state_floats()), 1, max_segments);
    float* packed = pool.shared_scratch<float>(
        ThreadPool::kSharedScratch0, count * (query_floats() + (1 + round_size) * state_floats()));
    float* totals = packed + count * query_floats();
    float* states = totals + count * state_floats();  // [segment of the round][query]
    pool.parallel_for(
        count, [&](Index q) { pack_queries(queries[q].token, packed + q * query_floats()); });

    const Index vectors = ceil_div(heads, kLanes);
    for (Index first = 0; first < max_segments; first += round_size) {
      pool.barrier();
      pool.parallel_for_dynamic(round_size * count, 1, [&](Index task) {
        const Index q = task % count;
        const Index segment = first + task / count;
        if (segment >= queries[q].num_segments()) return;
        attend_segment(queries[q], packed + q * query_floats(), segment, states_at(states, task));
      });
      pool.barrier();
      pool.parallel_for(count * vectors, [&](Index task) {
        const Index q = task / vectors;
        const Index head = task % vectors * kLanes;
        const HeadStates total = states_at(totals, q);
        if (first == 0) total.clear(head);
        for (Index s = 0; s < std::min(round_size, queries[q].num_segments() - first); ++s) {
          total.merge(states_at(states, s * count + q), head);
        }
        if (first + round_size >= max_segments) write_output(queries[q].token, total, head);
      });
    }
  }

  void run(const ThreadPool& pool) const {
    thread_local std::vector<Query> queries;  // each thread builds an identical list
    queries.clear();
    Index max_segments = 0;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Range tokens = batch.tokens(sequence);
      // Later tokens see more keys, and the longest tasks should start first.
      for (Index token = tokens.end - 1; token >= tokens.first; --token) {
        queries.push_back({sequence, token, keys_of(sequence, token)});
        max_segments = std::max(max_segments, queries.back().num_segments());
      }
    }
    const bool too_few_tasks =
        pool.num_threads() > 1 && Index(queries.size()) < kTasksPerThread * pool.num_threads();
    if (too_few_tasks && max_segments > 1) return run_split_kv(pool, queries, max_segments);
    run_by_token(pool, queries);
  }
};

}  // namespace

bool attend_latent(const ThreadPool& pool, void* cache, DType dtype, Index width, Index panel_width,
                   const float* queries, Index token_stride, Index head_stride,
                   const float* rope_queries, Index rope_token_stride, Index rope_head_stride,
                   Index heads, Index latent_size, float scale, Index window,
                   const int32_t* selection, Index top_k, const float* prior_scores,
                   const float* prior_values, const int32_t* query_starts, const int32_t* lengths,
                   const int32_t* block_tables, Index table_width, Index sequences,
                   Index block_size, Index span, float* log_sums, float* out) {
  const PagedBatch batch{query_starts, lengths, block_tables, table_width, sequences, block_size};
  const LatentAttention attention{{cache, dtype, width, panel_width},
                                  {batch, span},
                                  {queries, token_stride, head_stride},
                                  {rope_queries, rope_token_stride, rope_head_stride},
                                  heads,
                                  latent_size,
                                  scale,
                                  window,
                                  selection,
                                  top_k,
                                  {prior_scores, prior_values},
                                  log_sums,
                                  out};
  attention.run(pool);
  return true;
}

}  // namespace manyrail

// Paged attention for batches that mix prefills and decodes.
//
// Keys are split into segments at fixed positions. Each query attends to each segment separately,
// and the segments' softmax states are merged from left to right. Whether one thread does that or
// several (split-KV), and whichever queries share a tile, a query sees the same operations in the
// same order. Sparse attention differs only in its segments, which are each token's own spans.
#include "amx_segment.h"
#include "attention_plan.h"
#include "kernels.h"
#include "segment.h"

namespace manyrail {
namespace {

// Split-KV is used when there are fewer groups than this for each thread...
constexpr Index kTasksPerThread = 4;
// ...unless the segments' states would take more floats than this.
constexpr Index kMaxStateFloats = 32 << 20;

// The shared prefixes' states must outlive those of split-KV, so each has its own scratch buffer.
constexpr auto kPrefixScratch = ThreadPool::kSharedScratch0;
constexpr auto kSplitKvScratch = ThreadPool::kSharedScratch1;

template <class CacheT>
struct Attention {
  static constexpr bool kUsesAmx = kHasAmx && KVCache<CacheT>::kPaired;
  using SegmentT = std::conditional_t<kUsesAmx, amx::Segment, Segment<CacheT>>;

  KVCache<CacheT> cache;
  Batch batch;
  const float* queries;
  Index query_stride;
  float scale;
  float soft_cap;
  const float* sinks;  // [heads], or null
  float* out;
  float* prefix_states = nullptr;  // [kv_heads][num_prefix_rows]
  Index num_prefix_rows = 0;

  // A group's scaled queries, `padded_head_size()` apart, and the keys that each can see.
  struct Queries {
    const float* scaled;
    Range visible[kGroupRows];
  };

  Index floats_per_row() const { return SoftmaxState::floats_per_row(cache.padded_head_size()); }
  SoftmaxState states_at(float* memory) const { return {memory, cache.padded_head_size()}; }

  Index query_head(const QueryGroup& group, Index row) const {
    return group.kv_head * batch.heads_per_kv + row % batch.heads_per_kv;
  }

  // Where a row's head starts within its token's queries, or its output.
  Index head_offset(const QueryGroup& group, Index row) const {
    return query_head(group, row) * cache.head_size;
  }

  float* output(const QueryGroup& group, Index row) const {
    const Index width = batch.kv_heads * batch.heads_per_kv * cache.head_size;
    return out + row / batch.heads_per_kv * width + head_offset(group, row);
  }

  // A head's rows are too far apart for the hardware's prefetcher.
  void prefetch_rows(const QueryGroup& group) const {
    for (Index row = group.first_row; row < group.first_row + group.rows; ++row) {
      const Index token = row / batch.heads_per_kv;
      prefetch(queries + token * query_stride + head_offset(group, row), cache.head_size);
      prefetch_for_writing(output(group, row), cache.head_size);
    }
  }

  Queries gather_queries(const QueryGroup& group) const {
    thread_local Scratch memory;
    float* scaled = memory.reserve<float>(kGroupRows * cache.padded_head_size());
    Queries result;
    result.scaled = scaled;
    for (Index r = 0, sequence = group.sequence; r < group.rows; ++r) {
      const Index row = group.first_row + r;
      const Index token = row / batch.heads_per_kv;
      while (token >= batch.query_starts[sequence + 1]) ++sequence;
      result.visible[r] = batch.visible(sequence, token);
      const float* query = queries + token * query_stride + head_offset(group, row);
      for (Index d = 0; d < cache.head_size; ++d) scaled[d] = query[d] * scale;
      if constexpr (KVCache<CacheT>::kPaired) {
        to_bfloat_pairs(scaled, cache.head_size, reinterpret_cast<BFloatPair*>(scaled));
      }
      scaled += cache.padded_head_size();
    }
    return result;
  }

  // Copies the short spans of segment `index` to `target`, end to end, and returns their keys'
  // number. A selection ascends, so only the last of them can be the token's own, unfinished one.
  Index gather_spans(const QueryGroup& group, Index index, const KVCache<CacheT>& target) const {
    const SpanSelection& selection = batch.selection;
    const Index token = group.first_row / batch.heads_per_kv;
    const Index end_key = batch.visible(group.sequence, token).end;
    const Range places = selection.gathered_spans(token * batch.kv_heads + group.kv_head, index);
    Index num_keys = 0;
    dispatch_power_of_two<kCachePanel / 2>(selection.span_size, [&](auto span_size) {
      for (Index i = places.first; i < places.end && num_keys % span_size == 0; ++i) {
        const Index first_key = Index(selection.spans[i]) * span_size;
        if (first_key < 0 || first_key >= end_key) continue;
        const Index slot = batch.slot(group.sequence, first_key);
        cache.template copy_tokens<span_size>(slot, group.kv_head, target, num_keys);
        num_keys += std::min<Index>(span_size, end_key - first_key);
      }
    });
    return num_keys;
  }

  // Attends a group's queries to segment `index`.
  void attend_segment(const QueryGroup& group, const Queries& queries, Index index,
                      const SoftmaxState& result) const {
    result.clear(group.rows);
    if (batch.selection.is_gathered()) return attend_gathered(group, queries, index, result);
    const Range keys = batch.segment_keys(group, index);
    if (keys.empty()) return;
    const Index start = keys.first / kSegmentSize * kSegmentSize;
    Range visible[kGroupRows];
    for (Index r = 0; r < group.rows; ++r)
      visible[r] = queries.visible[r].intersect(keys).relative_to(start);
    const Range all_keys{visible[0].first, visible[group.rows - 1].end};
    const int32_t* table = batch.table(group.sequence) + start / cache.block_size;
    SegmentT segment(cache, table, group.kv_head, all_keys, soft_cap);
    if (!batch.is_sparse()) look_ahead(group, queries.visible[group.rows - 1].end, index, segment);
    attend_rows(group, queries, segment, visible, /*should_prefetch=*/true, result);
  }

  // Names the keys that this thread is likely to read next: those of the next segment, or else of
  // the next head.
  void look_ahead(const QueryGroup& group, Index end_key, Index index, SegmentT& segment) const {
    const bool is_last = index + 1 == group.segments.end;
    const Index head = group.kv_head + is_last;
    if (head == batch.kv_heads || batch.window) return;
    const Index start = (is_last ? group.segments.first : index + 1) * kSegmentSize;
    segment.prefetch_next(batch.table(group.sequence) + start / cache.block_size, head,
                          std::min(kSegmentSize, end_key - start));
  }

  // The gathered keys are the one block of a temporary cache, and every row sees them all.
  void attend_gathered(const QueryGroup& group, const Queries& queries, Index index,
                       const SoftmaxState& result) const {
    thread_local Scratch memory;
    KVCache<CacheT> gathered{nullptr, kSegmentSize, 1, cache.head_size};
    gathered.data = memory.reserve<CacheT>(gathered.page_size());
    const Range keys{0, gather_spans(group, index, gathered)};
    Range visible[kGroupRows];
    std::fill_n(visible, group.rows, keys);
    const int32_t block = 0;
    const SegmentT segment(gathered, &block, 0, keys, soft_cap);
    attend_rows(group, queries, segment, visible, /*should_prefetch=*/false, result);
  }

  // `visible` has the segment's keys that each row can see.
  void attend_rows(const QueryGroup& group, const Queries& queries, const SegmentT& segment,
                   const Range* visible, bool should_prefetch, const SoftmaxState& result) const {
    if constexpr (kUsesAmx) {
      if (segment.fits_tiles())
        return segment.attend_on_tiles(queries.scaled, visible, group.rows, should_prefetch,
                                       result);
    }
    const auto span = [&](Index row, Index rows) {
      return Range{visible[row].first, visible[row + rows - 1].end};
    };
    for_each_tile(group.rows, [&](auto tile_rows, Index row) {
      if (span(row, tile_rows).empty()) return;
      segment.template attend<tile_rows>(queries.scaled + row * cache.padded_head_size(),
                                         visible + row, span(row, tile_rows),
                                         should_prefetch && row == 0, result.from_row(row));
    });
  }

  // Normalizes the merged states, and stores them in `out`.
  void write_output(const QueryGroup& group, const SoftmaxState& total) const {
    for (Index r = 0; r < group.rows; ++r) {
      const Index row = group.first_row + r;
      float* target = output(group, row);
      float sum_exp = total.sum_exp(r);
      if (sinks) sum_exp += exp(splat(sinks[query_head(group, row)] - total.max_score(r)))[0];
      const float inverse = 1 / sum_exp;
      for (Index d = 0; d < cache.head_size; d += kLanes) {
        store(target + d, load(total.values(r) + d) * inverse, cache.head_size - d);
      }
    }
  }

  // Where a group's segments are merged. A prefix leaves its states for its suffixes to continue.
  SoftmaxState running_state(const QueryGroup& group) const {
    if (group.part != QueryGroup::kWhole) {
      return states_at(prefix_states).from_row(group.kv_head * num_prefix_rows + group.first_row);
    }
    thread_local Scratch memory;
    return states_at(memory.reserve<float>(kGroupRows * floats_per_row()));
  }

  // Merges a group's segments in order. `state_of(segment)` gives the states of each.
  template <class StateOf>
  void merge(const QueryGroup& group, StateOf state_of) const {
    const SoftmaxState total = running_state(group);
    if (group.part != QueryGroup::kSuffix) total.clear(group.rows);
    for (Index s = group.segments.first; s < group.segments.end; ++s)
      total.merge(state_of(s), group.rows);
    if (group.part != QueryGroup::kPrefix) write_output(group, total);
  }

  // The most groups that a thread takes at once. A sequence's heads prefetch for each other, but
  // one thread must not be left with all those of a sequence that is far longer than the rest.
  Index max_chunk(const ThreadPool& pool, const std::vector<QueryGroup>& groups) const {
    Index total_cost = 0;
    Index max_cost = 1;
    for (const QueryGroup& group : groups) {
      const Index cost = group.segments.size() * ceil_div(group.rows, kTileRows);
      total_cost += cost;
      max_cost = std::max(max_cost, cost);
    }
    return std::clamp<Index>(total_cost / (2 * pool.num_threads() * max_cost), 1, batch.kv_heads);
  }

  // Each task is a whole group.
  void run_by_group(const ThreadPool& pool, const std::vector<QueryGroup>& groups) const {
    thread_local Scratch memory;
    const SoftmaxState state = states_at(memory.reserve<float>(kGroupRows * floats_per_row()));
    pool.parallel_for_dynamic(groups.size(), max_chunk(pool, groups), [&](Index g) {
      prefetch_rows(groups[g]);
      const Queries gathered = gather_queries(groups[g]);
      merge(groups[g], [&](Index segment) {
        attend_segment(groups[g], gathered, segment, state);
        return state;
      });
    });
  }

  // Split-KV: each task is one segment of one group, and a second pass merges them.
  void run_split_kv(const ThreadPool& pool, const std::vector<QueryGroup>& groups,
                    Index max_segments, Index max_rows) const {
    const Index count = groups.size();
    float* memory = pool.shared_scratch<float>(kSplitKvScratch,
                                               count * max_segments * max_rows * floats_per_row());
    // The states are [group][segment][row].
    const auto state_at = [&](Index g, Index s) {
      const Index segment = s - groups[g].segments.first;
      return states_at(memory).from_row((g * max_segments + segment) * max_rows);
    };
    pool.parallel_for_dynamic(count * max_segments, 1, [&](Index task) {
      const Index g = task % count;
      const Index s = groups[g].segments.first + task / count;
      if (s < groups[g].segments.end)
        attend_segment(groups[g], gather_queries(groups[g]), s, state_at(g, s));
    });
    pool.barrier();
    pool.parallel_for(count,
                      [&](Index g) { merge(groups[g], [&](Index s) { return state_at(g, s); }); });
  }

  void run(const ThreadPool& pool, const std::vector<QueryGroup>& groups) const {
    const Index count = groups.size();
    Index segments = 0;
    Index rows = 0;
    for (const QueryGroup& group : groups) {
      segments = std::max(segments, group.segments.size());
      rows = std::max(rows, group.rows);
    }
    const bool too_few_tasks =
        pool.num_threads() > 1 && count < kTasksPerThread * pool.num_threads();
    const bool fits = count * segments * rows * floats_per_row() <= kMaxStateFloats;
    if (too_few_tasks && fits && segments > 1) return run_split_kv(pool, groups, segments, rows);
    run_by_group(pool, groups);
  }

  void run(const ThreadPool& pool) {
    thread_local Plan plan;  // each thread builds an identical plan
    plan.build(batch);
    if (!plan.prefixes.empty()) {
      num_prefix_rows = plan.prefixes.back().first_row + plan.prefixes.back().rows;
      prefix_states = pool.shared_scratch<float>(
          kPrefixScratch, batch.kv_heads * num_prefix_rows * floats_per_row());
      run(pool, plan.prefixes);
      pool.barrier();
    }
    run(pool, plan.groups);
  }
};

}  // namespace

Index cache_panel_width() { return kCachePanel; }

bool write_cache(const ThreadPool& pool, void* data, DType dtype, Index block_size, Index kv_heads,
                 Index head_size, const float* keys, Index key_stride, const float* values,
                 Index value_stride, const int32_t* slots, Index tokens) {
  dispatch_cache_type(data, dtype, block_size, kv_heads, head_size, [&](auto cache) {
    // By head, since the tokens of a panel share their cache lines.
    pool.parallel_for(tokens * kv_heads, [&](Index index) {
      const Index head = index / tokens;
      const Index token = index % tokens;
      if (token + 1 < tokens) {
        prefetch(keys + (token + 1) * key_stride + head * head_size, head_size);
        prefetch(values + (token + 1) * value_stride + head * head_size, head_size);
        if (slots[token + 1] >= 0) cache.prefetch_slot(slots[token + 1], head);
      }
      if (slots[token] < 0) return;
      cache.write(slots[token], head, keys + token * key_stride + head * head_size,
                  values + token * value_stride + head * head_size);
    });
  });
  return true;
}

bool attend(const ThreadPool& pool, void* data, DType dtype, Index block_size, Index kv_heads,
            Index head_size, const float* queries, Index query_stride, Index heads, float scale,
            Index window, float soft_cap, const float* sinks, const int32_t* spans, Index top_k,
            Index span_size, const int32_t* key_ends, const int32_t* query_starts,
            const int32_t* lengths, const int32_t* block_tables, Index table_width, Index sequences,
            float* out) {
  const Batch batch{{query_starts, lengths, block_tables, table_width, sequences, block_size},
                    kv_heads,
                    heads / kv_heads,
                    window,
                    {spans, top_k, span_size},
                    key_ends};
  if (!batch.has_valid_key_ends()) return false;
  dispatch_cache_type(data, dtype, block_size, kv_heads, head_size, [&](auto cache) {
    using CacheT = std::remove_pointer_t<decltype(cache.data)>;
    Attention<CacheT>{cache, batch, queries, query_stride, scale, soft_cap, sinks, out}.run(pool);
  });
  return true;
}

}  // namespace manyrail

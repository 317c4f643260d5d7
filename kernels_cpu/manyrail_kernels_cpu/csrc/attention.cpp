// Paged attention for batches that mix prompts and decodes.
//
// Keys are cut into segments at fixed positions. Each query is reduced over each segment on its
// own, and the segments are folded from left to right. Whether one thread does that or several,
// and whichever queries share a tile, a query sees the same operations in the same order.
#include "kernels.h"
#include "segment.h"

namespace manyrail {
namespace {

constexpr Index kGroupRows = 48;                // queries that share one reading of a segment
constexpr Index kTasksPerThread = 4;            // with fewer, the segments become the tasks
constexpr Index kMostPartialFloats = 32 << 20;  // unless their results would outgrow this

// Some of the queries that read one KV head through one block table. Rows count the batch's tokens,
// and within each token the query heads of that KV head.
struct Group {
  Index kv_head, first_row, rows;
  Index sequence;  // of the first row
  Range segments;
  enum Part { kWhole, kPrefix, kRest } part;  // the rest goes on from the fold of a shared prefix
};

// Where a step's queries are, and which keys they see.
struct Batch {
  const Id *query_starts, *lengths, *block_tables;
  Index table_width, sequences;
  Index block_size, kv_heads, heads_per_kv, window;

  const Id* table(Index sequence) const { return block_tables + sequence * table_width; }
  Index first_row(Index sequence) const { return query_starts[sequence] * heads_per_kv; }

  Range visible(Index sequence, Index token) const {
    const Index end = token + 1 + lengths[sequence] - query_starts[sequence + 1];
    return {window ? std::max<Index>(0, end - window) : 0, end};
  }

  // The segments of the same blocks that every query of both sequences sees whole.
  Index common_segments(Index a, Index b) const {
    const auto computed = [&](Index s) {
      return lengths[s] - (query_starts[s + 1] - query_starts[s]);
    };
    const Index blocks = window ? 0 : std::min(computed(a), computed(b)) / block_size;
    return (std::mismatch(table(a), table(a) + blocks, table(b)).first - table(a)) * block_size /
           kSegment;
  }
};

// Divides a step into groups. Neighbours in the batch with few queries each and the same prefix
// first go through that together, and then each on its own.
class Plan {
 public:
  std::vector<Group> prefixes, groups;

  void make(const Batch& batch) {
    prefixes.clear(), groups.clear();
    for (Index first = 0, end; first < batch.sequences; first = end) {
      Index shared = 0;
      for (end = first + 1; end < batch.sequences; ++end) {
        if (batch.first_row(end + 1) - batch.first_row(first) > kGroupRows) break;
        const Index common = batch.common_segments(first, end);
        if (common == 0) break;
        shared = shared ? std::min(shared, common) : common;
      }
      const Index row = batch.first_row(first), rows = batch.first_row(end) - row;
      for (Index head = 0; shared && rows && head < batch.kv_heads; ++head) {
        prefixes.push_back({head, row, rows, first, {0, shared}, Group::kPrefix});
      }
      for (Index sequence = first; sequence < end; ++sequence) add(batch, sequence, shared);
    }
  }

 private:
  void add(const Batch& batch, Index sequence, Index shared) {
    const Index first = batch.first_row(sequence), end = batch.first_row(sequence + 1);
    for (Index head = 0; head < batch.kv_heads; ++head) {
      // Later queries see more keys, and the longest tasks should start first.
      for (Index row = first + round_up(end - first, kGroupRows) - kGroupRows; row >= first;
           row -= kGroupRows) {
        const Index rows = std::min(kGroupRows, end - row);
        const Index first_key = batch.visible(sequence, row / batch.heads_per_kv).first;
        const Index end_key = batch.visible(sequence, (row + rows - 1) / batch.heads_per_kv).end;
        const Range segments{std::max(shared, first_key / kSegment), ceil_div(end_key, kSegment)};
        groups.push_back(
            {head, row, rows, sequence, segments, shared ? Group::kRest : Group::kWhole});
      }
    }
  }
};

template <class Stored>
struct Attention {
  Cache<Stored> cache;
  Batch batch;
  const float* queries;
  Index query_stride;
  float scale, soft_cap;
  float* out;
  float* kept = nullptr;  // the folds of shared prefixes: [kv_heads][kept_rows]
  Index kept_rows = 0;

  // A group's queries, scaled and `width()` apart, and the keys that each can see.
  struct Queries {
    const float* scaled;
    Range visible[kGroupRows];
  };

  Index row_floats() const { return Partial::floats(cache.width()); }
  Partial partials(float* memory) const { return {memory, cache.width()}; }

  Index feature_of(const Group& group, Index row) const {
    return (group.kv_head * batch.heads_per_kv + row % batch.heads_per_kv) * cache.head_size;
  }

  Queries gather(const Group& group) const {
    thread_local Scratch memory;
    float* scaled = memory.take<float>(kGroupRows * cache.width());
    Queries result;
    result.scaled = scaled;
    for (Index r = 0, sequence = group.sequence; r < group.rows; ++r) {
      const Index row = group.first_row + r, token = row / batch.heads_per_kv;
      while (token >= batch.query_starts[sequence + 1]) ++sequence;
      result.visible[r] = batch.visible(sequence, token);
      const float* query = queries + token * query_stride + feature_of(group, row);
      for (Index d = 0; d < cache.head_size; ++d) scaled[d] = query[d] * scale;
      if constexpr (Cache<Stored>::kPaired) {
        round_to_pairs(scaled, cache.head_size, reinterpret_cast<BFloatPair*>(scaled));
      }
      scaled += cache.width();
    }
    return result;
  }

  void reduce(const Group& group, const Queries& queries, Index index,
              const Partial& result) const {
    const Index start = index * kSegment;
    Range own[kGroupRows];
    for (Index r = 0; r < group.rows; ++r)
      own[r] = queries.visible[r].minus(start).within({0, kSegment});
    const auto span = [&](Index row, Index rows) {
      return Range{own[row].first, own[row + rows - 1].end};
    };
    const Id* table = batch.table(group.sequence) + start / cache.block_size;
    const Segment<Stored> segment(cache, table, group.kv_head, span(0, group.rows), soft_cap);
    result.clear(group.rows);
    for_each_tile(group.rows, [&](auto height, Index row) {
      if (span(row, height).empty()) return;
      segment.template reduce<height>(queries.scaled + row * cache.width(), own + row,
                                      span(row, height), row == 0, result.from(row));
    });
  }

  void write(const Group& group, const Partial& total) const {
    const Index width = batch.kv_heads * batch.heads_per_kv * cache.head_size;
    for (Index r = 0; r < group.rows; ++r) {
      const Index row = group.first_row + r;
      float* target = out + row / batch.heads_per_kv * width + feature_of(group, row);
      for (Index d = 0; d < cache.head_size; d += kLanes) {
        store(target + d, load(total.values(r) + d) / total.sum(r), cache.head_size - d);
      }
    }
  }

  template <class PartialOf>
  void fold(const Group& group, PartialOf partial_of) const {
    thread_local Scratch memory;
    const Partial total = group.part == Group::kWhole
                              ? partials(memory.take<float>(kGroupRows * row_floats()))
                              : partials(kept).from(group.kv_head * kept_rows + group.first_row);
    if (group.part != Group::kRest) total.clear(group.rows);
    for (Index s = group.segments.first; s < group.segments.end; ++s)
      total.fold(partial_of(s), group.rows);
    if (group.part != Group::kPrefix) write(group, total);
  }

  void run_by_group(const Team& team, const std::vector<Group>& groups) const {
    thread_local Scratch memory;
    const Partial partial = partials(memory.take<float>(kGroupRows * row_floats()));
    team.deal(groups.size(), 1, [&](Index g) {
      const Queries gathered = gather(groups[g]);
      fold(groups[g], [&](Index segment) {
        reduce(groups[g], gathered, segment, partial);
        return partial;
      });
    });
  }

  void run_by_segment(const Team& team, const std::vector<Group>& groups, Index most_segments,
                      Index most_rows) const {
    const Index count = groups.size();
    float* memory =
        team.shared<float>(Team::kForLayer, count * most_segments * most_rows * row_floats());
    const auto partial_at = [&](Index g, Index s) {
      return partials(memory).from((g * most_segments + s - groups[g].segments.first) * most_rows);
    };
    team.deal(count * most_segments, 1, [&](Index task) {
      const Index g = task % count, s = groups[g].segments.first + task / count;
      if (s < groups[g].segments.end) reduce(groups[g], gather(groups[g]), s, partial_at(g, s));
    });
    team.wait();
    team.each(count, [&](Index g) { fold(groups[g], [&](Index s) { return partial_at(g, s); }); });
  }

  void run(const Team& team, const std::vector<Group>& groups) const {
    const Index count = groups.size();
    Index segments = 0, rows = 0;
    for (const Group& group : groups) {
      segments = std::max(segments, group.segments.end - group.segments.first);
      rows = std::max(rows, group.rows);
    }
    const bool few = team.size() > 1 && count < kTasksPerThread * team.size();
    const bool fits = count * segments * rows * row_floats() <= kMostPartialFloats;
    if (few && fits && segments > 1) return run_by_segment(team, groups, segments, rows);
    run_by_group(team, groups);
  }

  void run(const Team& team) {
    thread_local Plan plan;  // every thread makes the same
    plan.make(batch);
    if (!plan.prefixes.empty()) {
      kept_rows = plan.prefixes.back().first_row + plan.prefixes.back().rows;
      kept = team.shared<float>(Team::kForKernel, batch.kv_heads * kept_rows * row_floats());
      run(team, plan.prefixes);
      team.wait();
    }
    run(team, plan.groups);
  }
};

}  // namespace

Index panel_width() { return kCachePanel; }

bool write_cache(const Team& team, void* data, DType dtype, Index block_size, Index kv_heads,
                 Index head_size, const float* keys, Index key_stride, const float* values,
                 Index value_stride, const Id* slots, Index tokens) {
  with_cache(data, dtype, block_size, kv_heads, head_size, [&](auto cache) {
    team.each(tokens * kv_heads, [&](Index index) {
      const Index token = index / kv_heads, head = index % kv_heads;
      if (slots[token] < 0) return;
      cache.write(slots[token], head, keys + token * key_stride + head * head_size,
                  values + token * value_stride + head * head_size);
    });
  });
  return true;
}

bool attend(const Team& team, void* data, DType dtype, Index block_size, Index kv_heads,
            Index head_size, const float* queries, Index query_stride, Index heads, float scale,
            Index window, float soft_cap, const Id* query_starts, const Id* lengths,
            const Id* block_tables, Index table_width, Index sequences, float* out) {
  const Batch batch{query_starts, lengths,  block_tables,     table_width, sequences,
                    block_size,   kv_heads, heads / kv_heads, window};
  with_cache(data, dtype, block_size, kv_heads, head_size, [&](auto cache) {
    using Stored = std::remove_pointer_t<decltype(cache.data)>;
    Attention<Stored>{cache, batch, queries, query_stride, scale, soft_cap, out}.run(team);
  });
  return true;
}

}  // namespace manyrail

// Which keys each query of a step attends to, and how the queries are grouped into tasks.
#pragma once

#include <vector>

#include "paged_batch.h"
#include "segment.h"

namespace manyrail {

constexpr Index kGroupRows = 48;  // query rows that share one read of a segment

// A group of query rows that read one KV head through one block table: the unit of work.
//
// row = token * heads_per_kv + (the query head's index among those of that KV head)
struct QueryGroup {
  Index kv_head;
  Index first_row;
  Index rows;
  Index sequence;  // of the first row
  Range segments;
  // A suffix continues from the softmax state that its shared prefix left.
  enum Part { kWhole, kPrefix, kSuffix } part;
};

// The spans of keys that sparse attention reads. A span is cut where a dense segment would end, and
// each of its pieces is one segment. Short spans would leave most of each panel unused, so they are
// instead gathered, as many as fill a segment.
struct SpanSelection {
  const std::int32_t* spans;  // [tokens][kv_heads][top_k], or null for dense attention
  Index top_k;
  Index span_size;

  // Whether a span is whole pairs of keys, and several of them make a panel.
  bool is_gathered() const {
    return spans && span_size % 2 == 0 && kCachePanel / 2 % span_size == 0;
  }

  Index pieces_per_span() const {
    return kSegmentSize % span_size ? ceil_div(span_size, kSegmentSize) + 1 : 1;
  }

  Index num_segments() const {
    return is_gathered() ? ceil_div(top_k * span_size, kSegmentSize) : top_k * pieces_per_span();
  }

  // The places in `spans` of those that one segment gathers.
  Range gathered_spans(Index list, Index segment) const {
    const Index count = kSegmentSize / span_size;
    const Index first = list * top_k + segment * count;
    return {first, std::min(first + count, (list + 1) * top_k)};
  }

  // Empty for padding, and for the pieces that a span does not need.
  Range segment_keys(Index list, Index segment) const {
    const Index span = spans[list * top_k + segment / pieces_per_span()];
    if (span < 0) return {0, 0};
    const Range keys{span * span_size, (span + 1) * span_size};
    const Index start = (keys.first / kSegmentSize + segment % pieces_per_span()) * kSegmentSize;
    return keys.intersect({start, start + kSegmentSize});
  }
};

// Where a step's queries are, and which keys they see.
struct Batch : PagedBatch {
  Index kv_heads;
  Index heads_per_kv;
  Index window;
  SpanSelection selection;
  const std::int32_t* key_ends;  // [tokens], as the sdk's `KeyEnds`, or null for a causal mask

  bool is_sparse() const { return selection.spans; }
  Index first_row(Index sequence) const { return query_starts[sequence] * heads_per_kv; }

  // The keys that a token attends to.
  Range visible(Index sequence, Index token) const {
    const Index end = position(sequence, token) + 1;
    return {window ? std::max<Index>(0, end - window) : 0, key_ends ? key_ends[token] : end};
  }

  // Whether each token sees itself, no fewer keys than the one before, and none past its sequence.
  bool has_valid_key_ends() const {
    for (Index sequence = 0; key_ends && sequence < sequences; ++sequence) {
      const Range own = tokens(sequence);
      for (Index token = own.first; token < own.end; ++token) {
        const Index end = key_ends[token];
        if (end <= position(sequence, token) || end > lengths[sequence]) return false;
        if (token > own.first && end < key_ends[token - 1]) return false;
      }
    }
    return true;
  }

  // The keys in one of a group's segments.
  Range segment_keys(const QueryGroup& group, Index segment) const {
    if (!is_sparse()) return {segment * kSegmentSize, (segment + 1) * kSegmentSize};
    const Index token = group.first_row / heads_per_kv;
    const Range keys = selection.segment_keys(token * kv_heads + group.kv_head, segment);
    return keys.intersect(visible(group.sequence, token));
  }

  // The number of leading segments that two sequences share and have already computed.
  Index num_shared_segments(Index a, Index b) const {
    const auto num_computed = [&](Index s) {
      return lengths[s] - (query_starts[s + 1] - query_starts[s]);
    };
    if (window) return 0;
    const Index max_blocks = std::min(num_computed(a), num_computed(b)) / block_size;
    const auto* first_different = std::mismatch(table(a), table(a) + max_blocks, table(b)).first;
    const Index num_shared_blocks = first_different - table(a);
    return num_shared_blocks * block_size / kSegmentSize;
  }
};

// Divides a step into query groups.
//
// Adjacent sequences with few queries and a shared prefix attend to the prefix together, and then
// each to its own suffix (cascade attention).
class Plan {
 public:
  std::vector<QueryGroup> prefixes;
  std::vector<QueryGroup> groups;

  void build(const Batch& batch) {
    prefixes.clear();
    groups.clear();
    if (batch.is_sparse()) return build_sparse(batch);
    for (Index first = 0, end; first < batch.sequences; first = end) {
      Index num_shared = 0;
      for (end = first + 1; end < batch.sequences; ++end) {
        if (batch.first_row(end + 1) - batch.first_row(first) > kGroupRows) break;
        const Index common = batch.num_shared_segments(first, end);
        if (common == 0) break;
        num_shared = num_shared ? std::min(num_shared, common) : common;
      }
      const Index row = batch.first_row(first);
      const Index rows = batch.first_row(end) - row;
      if (num_shared && rows) {
        for (Index head = 0; head < batch.kv_heads; ++head) {
          prefixes.push_back({head, row, rows, first, {0, num_shared}, QueryGroup::kPrefix});
        }
      }
      for (Index sequence = first; sequence < end; ++sequence)
        add_sequence(batch, sequence, num_shared);
    }
  }

 private:
  // Each token has its own spans, so a group holds the heads of only one.
  void build_sparse(const Batch& batch) {
    const Range segments{0, batch.selection.num_segments()};
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
      const Range tokens = batch.tokens(sequence);
      for (Index head = 0; head < batch.kv_heads; ++head) {
        for (Index token = tokens.first; token < tokens.end; ++token) {
          const Index end = (token + 1) * batch.heads_per_kv;
          for (Index row = token * batch.heads_per_kv; row < end; row += kGroupRows) {
            const Index rows = std::min(kGroupRows, end - row);
            groups.push_back({head, row, rows, sequence, segments, QueryGroup::kWhole});
          }
        }
      }
    }
  }

  void add_sequence(const Batch& batch, Index sequence, Index num_shared) {
    const Index first = batch.first_row(sequence);
    const Index end = batch.first_row(sequence + 1);
    for (Index head = 0; head < batch.kv_heads; ++head) {
      // Later queries see more keys, and the longest tasks should start first.
      for (Index row = first + round_up(end - first, kGroupRows) - kGroupRows; row >= first;
           row -= kGroupRows) {
        const Index rows = std::min(kGroupRows, end - row);
        const Index first_key = batch.visible(sequence, row / batch.heads_per_kv).first;
        const Index end_key = batch.visible(sequence, (row + rows - 1) / batch.heads_per_kv).end;
        const Range segments{std::max(num_shared, first_key / kSegmentSize),
                             ceil_div(end_key, kSegmentSize)};
        groups.push_back({head, row, rows, sequence, segments,
                          num_shared ? QueryGroup::kSuffix : QueryGroup::kWhole});
      }
    }
  }
};

}  // namespace manyrail

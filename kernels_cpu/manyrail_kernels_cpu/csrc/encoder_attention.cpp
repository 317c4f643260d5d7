// An encoder's attention: bidirectional, within each sequence of a packed batch.
//
// With no cache to dictate a layout, queries lie in the vector lanes (see packed_head.h). So both
// matmuls use the GEMM's whole register tile, and the softmax never reduces across lanes.
//
// One thread takes a panel of queries through all their keys, a block at a time, with an online
// softmax. Panels and blocks lie at fixed positions in a sequence, whatever the batch or the
// threads.
#include <vector>

#include "kernels.h"
#include "packed_head.h"
#include "paged_batch.h"

namespace manyrail {
namespace {

// The most panels that a thread takes at once. It packs their KV head once for all of them.
constexpr Index kMaxChunk = 32;

// Each head's bias by query position minus key position, as encoder_attention.py prepares it.
struct RelativeBias {
  static constexpr Index kMargin = 16;  // copies of the first and of the last entry
  static_assert(kLanes <= kMargin);

  const float* table;  // [heads][kMargin + 2 * reach + 1 + kMargin], or null
  Index reach;

  // For a vector of consecutive queries, the first of which is `distance` after the key.
  Vec at(Index head, Index distance) const {
    const Index radius = kMargin + reach;
    return load(table + head * (2 * radius + 1) + radius + std::clamp(distance, -radius, reach));
  }
};

// A panel of one sequence's queries, for each of the query heads of one KV head: the unit of work.
struct Task {
  Range tokens;  // of the sequence
  Index kv_head;
  Index first_query;  // a position in the sequence

  Range queries() const {
    return {first_query, std::min(first_query + kPanelWidth, tokens.size())};
  }

  Rows rows_of(const StridedHeads& x, Index head) const {
    return {x.at(tokens.first, head), tokens.size(), x.token_stride};
  }
};

struct Problem {
  StridedHeads queries;
  StridedHeads keys;
  StridedHeads values;
  Index heads;
  Index kv_heads;
  Index head_size;
  float scale;
  Index max_distance;  // or negative for none
  RelativeBias bias;
  float* out;

  // The keys that any of a task's queries sees.
  Range visible(const Task& task) const {
    const Range all{0, task.tokens.size()};
    if (max_distance < 0) return all;
    return all.intersect({task.first_query - max_distance, task.queries().end + max_distance});
  }
};

// One head's attention for one panel of queries, which is `Vectors` wide.
template <class Input, int Vectors>
class QueryPanel {
 public:
  using Head = PackedHead<Input>;

  QueryPanel(const Problem& problem, const Task& task, Index head, const Head& packed)
      : problem_(problem), task_(task), head_(head), packed_(packed) {
    thread_local Scratch memory;
    const Index panel_size = packed.panel_rows() * Vectors;
    queries_ = memory.reserve<Vec>(3 * panel_size + kKeysPerBlock * Vectors);
    output_ = queries_ + panel_size;
    block_output_ = output_ + panel_size;
    scores_ = block_output_ + panel_size;
    std::fill_n(max_scores_, Vectors, splat(kNoMaximum));
  }

  __attribute__((flatten)) void attend() {
    pack_queries();
    const Range visible = problem_.visible(task_);
    const Range keys{visible.first / Head::kPadding * Head::kPadding,
                     round_up(visible.end, Head::kPadding)};
    for (Index start = keys.first / kKeysPerBlock * kKeysPerBlock; start < keys.end;
         start += kKeysPerBlock) {
      attend_block(keys.intersect({start, start + kKeysPerBlock}), start <= keys.first);
    }
    write_output();
  }

 private:
  static constexpr Index kValuesPerInput = Head::kValuesPerInput;

  Index first_query(int vector) const { return task_.first_query + vector * kLanes; }

  float* output_row(Index query) const {
    const Index token = task_.tokens.first + query;
    return problem_.out + (token * problem_.heads + head_) * problem_.head_size;
  }

  // Scales and transposes them. Lanes past the end of the sequence get zeros.
  void pack_queries() const {
    const Rows rows = task_.rows_of(problem_.queries, head_);
    Vec* const panel = queries_;
    for (int v = 0; v < Vectors; ++v) {
      for (Index row = 0; row < packed_.query_rows(); row += kLanes) {
        const Index d = row * kValuesPerInput;
        const auto load_row = [&, first = first_query(v)](Index i) {
          if (first + i >= rows.count) return Vec{};
          return Head::load_inputs(rows[first + i] + d, problem_.head_size - d, problem_.scale);
        };
        transpose(load_row, [&](Index i, Vec x) { panel[(row + i) * Vectors + v] = x; });
      }
    }
    for (Index query = task_.first_query; query < task_.queries().end; ++query) {
      prefetch_for_writing(output_row(query), problem_.head_size);
      if (query + kPanelWidth < rows.count) prefetch(rows[query + kPanelWidth], problem_.head_size);
    }
  }

  void attend_block(Range keys, bool is_first) {
    packed_.template compute_scores<Vectors>(keys, queries_, scores_);
    if (problem_.bias.table) add_bias(keys);
    if (problem_.max_distance >= 0) hide_distant(keys);
    hide_padding(keys);
    Vec factors[Vectors];
    raise_maxima(keys.size(), factors);
    exponentiate(keys.size(), factors);
    packed_.template compute_output<Vectors>(keys, scores_, is_first ? output_ : block_output_);
    if (is_first) return;
    for_each(output_, problem_.head_size, [&, addends = block_output_](Vec& total, Index d, int v) {
      total = fma(total, factors[v], addends[d * Vectors + v]);
    });
  }

  // Calls `body(x, row, vector)` for each vector of a panel.
  template <class Body>
  static ALWAYS_INLINE void for_each(Vec* panel, Index rows, Body body) {
    for (Index row = 0; row < rows; ++row) {
      for (int v = 0; v < Vectors; ++v) body(panel[row * Vectors + v], row, v);
    }
  }

  void add_bias(Range keys) const {
    for_each(scores_, keys.size(), [&](Vec& scores, Index row, int v) {
      scores += problem_.bias.at(head_, first_query(v) - keys.first - row);
    });
  }

  void hide_distant(Range keys) const {
    const int limit = std::min(problem_.max_distance, task_.tokens.size());
    for_each(scores_, keys.size(), [&](Vec& scores, Index row, int v) {
      const VecI32 distances = lane_indices() + int(first_query(v) - keys.first - row);
      scores = distances < -limit || distances > limit ? splat(-kInfinity) : scores;
    });
  }

  void hide_padding(Range keys) const {
    const Index num_real = std::min(keys.end, task_.tokens.size()) - keys.first;
    std::fill(scores_ + num_real * Vectors, scores_ + keys.size() * Vectors, splat(-kInfinity));
  }

  // Takes in a block's scores. Earlier sums must then be multiplied by `factors`.
  void raise_maxima(Index num_keys, Vec* factors) {
    Vec maxima[Vectors];
    std::copy_n(max_scores_, Vectors, maxima);
    for_each(scores_, num_keys,
             [&](Vec scores, Index, int v) { maxima[v] = max(maxima[v], scores); });
    for (int v = 0; v < Vectors; ++v) {
      factors[v] = softmax_exp(max_scores_[v] - maxima[v]);
      max_scores_[v] = maxima[v];
    }
  }

  // Replaces the scores with a panel of weights, exp(score - maximum).
  void exponentiate(Index num_keys, const Vec* factors) {
    Vec maxima[Vectors];
    std::copy_n(max_scores_, Vectors, maxima);
    Vec sums[Vectors] = {};
    for_each(scores_, num_keys / kValuesPerInput, [&](Vec& inputs, Index row, int v) {
      Vec weights[kValuesPerInput];
      for (Index i = 0; i < kValuesPerInput; ++i) {
        const Vec excess = scores_[(row * kValuesPerInput + i) * Vectors + v] - maxima[v];
        weights[i] = Head::kPaired ? coarse_exp(excess) : softmax_exp(excess);
        sums[v] += weights[i];
      }
      inputs = Head::merge_inputs([&](Index i) { return weights[i]; });
    });
    for (int v = 0; v < Vectors; ++v) sums_[v] = fma(sums_[v], factors[v], sums[v]);
  }

  // Normalizes the output, and transposes it back.
  void write_output() const {
    const Index head_size = problem_.head_size;
    const Index stride = problem_.heads * head_size;
    for (int v = 0; v < Vectors; ++v) {
      const Vec inverses = 1.0f / sums_[v];
      const Index num_queries = task_.tokens.size() - first_query(v);
      float* target = output_row(first_query(v));
      for (Index d = 0; d < head_size; d += kLanes) {
        const auto load_row = [&](Index i) {
          return d + i < head_size ? output_[(d + i) * Vectors + v] * inverses : Vec{};
        };
        transpose(load_row, [&](Index i, Vec x) {
          if (i < num_queries) store(target + i * stride + d, x, head_size - d);
        });
      }
    }
  }

  const Problem problem_;
  const Task task_;
  const Index head_;
  const Head& packed_;
  Vec* queries_;
  Vec* scores_;
  Vec* block_output_;
  Vec* output_;  // not yet normalized
  Vec max_scores_[Vectors];
  Vec sums_[Vectors] = {};  // of exp(score - maximum)
};

template <class Input>
void run(const ThreadPool& pool, const Problem& problem, const std::vector<Task>& tasks) {
  const Index heads_per_kv = problem.heads / problem.kv_heads;
  PackedHead<Input> packed(problem.head_size);
  const Task* last = nullptr;
  pool.parallel_for_dynamic(tasks.size(), kMaxChunk, [&](Index index) {
    const Task& task = tasks[index];
    if (!last || last->tokens.first != task.tokens.first || last->kv_head != task.kv_head) {
      packed.pack(task.rows_of(problem.keys, task.kv_head),
                  task.rows_of(problem.values, task.kv_head));
    }
    last = &task;
    dispatch_constant<2>(ceil_div(task.queries().size(), kLanes), [&](auto vectors) {
      for (Index i = 0; i < heads_per_kv; ++i) {
        QueryPanel<Input, vectors>(problem, task, task.kv_head * heads_per_kv + i, packed).attend();
      }
    });
  });
}

}  // namespace

bool attend_encoder(const ThreadPool& pool, const float* queries, Index query_stride,
                    Index query_head_stride, const float* keys, Index key_stride,
                    Index key_head_stride, const float* values, Index value_stride,
                    Index value_head_stride, Index tokens, Index heads, Index kv_heads,
                    Index head_size, float scale, Index max_distance, const float* bias,
                    Index bias_reach, bool allow_bfloat16, const int32_t* starts, Index sequences,
                    float* out) {
  const int32_t* starts_end = starts + sequences + 1;
  if (!std::is_sorted(starts, starts_end) || !all_in_range(starts, sequences + 1, 0, tokens + 1)) {
    return false;
  }
  thread_local std::vector<Task> tasks;  // each thread builds an identical list
  tasks.clear();
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    const Range own_tokens{starts[sequence], starts[sequence + 1]};
    for (Index kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (Index query = 0; query < own_tokens.size(); query += kPanelWidth) {
        tasks.push_back({own_tokens, kv_head, query});
      }
    }
  }
  const Problem problem{{queries, query_stride, query_head_stride},
                        {keys, key_stride, key_head_stride},
                        {values, value_stride, value_head_stride},
                        heads,
                        kv_heads,
                        head_size,
                        scale,
                        max_distance,
                        {bias, bias_reach},
                        out};
  using Rounded = std::conditional_t<kHasBFloatDot, BFloatPair, float>;
  (allow_bfloat16 ? run<Rounded> : run<float>)(pool, problem, tasks);
  return true;
}

}  // namespace manyrail

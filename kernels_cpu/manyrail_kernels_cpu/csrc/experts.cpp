// The experts' MLPs of a MoE layer, fused into one kernel.
#include <numeric>

#include "kernels.h"

namespace manyrail {
namespace {

// A step's (token, expert) choices sorted by expert, and the tasks that cover them. Every thread
// builds the same plan.
class Plan {
 public:
  // An expert's work is split into `num_parts` tasks, each of which takes a share of its panels.
  struct Task {
    Index expert;
    Range rows;  // of the sorted choices
    Index part, num_parts;

    Range panels(const PackedLayer& layer) const { return layer.share_of_panels(part, num_parts); }
  };

  std::vector<Index> choices;  // for each sorted row, its index in `ids`
  std::vector<Index> rows;     // the inverse of `choices`
  std::vector<Task> tasks;

  void build(const int32_t* ids, Index num_choices, Index num_experts, Index threads) {
    sort(ids, num_choices, num_experts);
    Index total = 0;
    for (Index expert = 0; expert < num_experts; ++expert) total += cost(expert);
    tasks.clear();
    for (Index expert = 0; expert < num_experts; ++expert) {
      const Index num_parts = ceil_div(cost(expert) * kTasksPerThread * threads, total);
      for (Index part = 0; part < num_parts; ++part)
        tasks.push_back({expert, rows_of(expert), part, num_parts});
    }
  }

 private:
  static constexpr Index kTasksPerThread = 4;
  static constexpr Index kMemoryBoundRows = 8;  // fewer rows take just as long

  Range rows_of(Index expert) const { return {starts_[expert], starts_[expert + 1]}; }

  Index cost(Index expert) const {
    return rows_of(expert).empty() ? 0 : std::max(rows_of(expert).size(), kMemoryBoundRows);
  }

  // A counting sort, which fills each expert's rows from their end.
  void sort(const int32_t* ids, Index num_choices, Index num_experts) {
    starts_.assign(num_experts + 1, 0);
    for (Index choice = 0; choice < num_choices; ++choice) ++starts_[ids[choice]];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    choices.resize(num_choices);
    rows.resize(num_choices);
    for (Index choice = num_choices - 1; choice >= 0; --choice) {
      rows[choice] = --starts_[ids[choice]];
      choices[rows[choice]] = choice;
    }
  }

  std::vector<Index> starts_;
};

}  // namespace

// Fused MoE. One parallel loop runs every expert's gate_up projection, and another every down
// projection: two barriers, however many experts are active. Each token's experts are then summed
// in order of id.
bool fused_moe(const ThreadPool& pool, const PackedLayer* gate_ups, const PackedLayer* downs,
               Index num_experts, const float* x, Index rows, Index x_stride, const int32_t* ids,
               const float* weights, Index top_k, float* out) {
  const Index num_choices = rows * top_k;
  const Index hidden_size = downs->columns;
  const Index intermediate_size = downs->depth;
  if (!all_in_range(ids, num_choices, 0, num_experts)) return false;
  if (num_choices == 0) return true;
  thread_local Plan plan;
  plan.build(ids, num_choices, num_experts, pool.num_threads());
  float* intermediate = pool.shared_scratch<float>(ThreadPool::kSharedScratch0,
                                                   num_choices * (intermediate_size + hidden_size));
  float* results = intermediate + num_choices * intermediate_size;

  pool.parallel_for_dynamic(plan.tasks.size(), 1, [&](Index index) {
    const auto& task = plan.tasks[index];
    const PackedLayer& layer = gate_ups[task.expert];
    if (task.panels(layer).empty()) return;  // many threads make more parts than there are panels
    thread_local Scratch memory;
    float* gathered = memory.reserve<float>(task.rows.size() * hidden_size);
    for (Index i = 0; i < task.rows.size(); ++i) {
      const Index token = plan.choices[task.rows.first + i] / top_k;
      std::copy_n(x + token * x_stride, hidden_size, gathered + i * hidden_size);
    }
    multiply(ThreadPool::single_thread(), layer, task.panels(layer),
             {gathered, task.rows.size(), hidden_size},
             intermediate + task.rows.first * intermediate_size);
  });
  pool.barrier();
  pool.parallel_for_dynamic(plan.tasks.size(), 1, [&](Index index) {
    const auto& task = plan.tasks[index];
    const PackedLayer& layer = downs[task.expert];
    const Rows inputs{intermediate + task.rows.first * intermediate_size, task.rows.size(),
                      intermediate_size};
    multiply(ThreadPool::single_thread(), layer, task.panels(layer), inputs,
             results + task.rows.first * hidden_size);
  });
  pool.barrier();
  pool.parallel_for_columns(rows, hidden_size, [&](Index token, Range columns) {
    float* total = out + token * hidden_size;
    std::fill(total + columns.first, total + columns.end, 0.0f);
    for (Index choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      const float* result = results + plan.rows[choice] * hidden_size;
      const float weight = weights[choice];
      for (Index d = columns.first; d < columns.end; ++d) total[d] += weight * result[d];
    }
  });
  return true;
}

}  // namespace manyrail

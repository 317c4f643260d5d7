// Routing, and mixtures of experts.
#include <numeric>

#include "kernels.h"

namespace manyrail {
namespace {

void route_row(const float* logits, Index experts, Index top_k, bool renormalize, Id* ids,
               float* weights) {
  thread_local Scratch memory;
  Id* ranked = memory.take<Id>(experts);
  std::iota(ranked, ranked + experts, 0);
  const auto key = [&](Id id) { return std::isnan(logits[id]) ? kInfinity : logits[id]; };
  std::partial_sort(ranked, ranked + top_k, ranked + experts,
                    [&](Id a, Id b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
  const float top = logits[ranked[0]];
  std::partial_sort_copy(ranked, ranked + top_k, ids, ids + top_k);
  double total = 0;
  for (Index i = 0; i < (renormalize ? top_k : experts); ++i) {
    total += std::exp(logits[renormalize ? ids[i] : i] - top);
  }
  for (Index i = 0; i < top_k; ++i) weights[i] = std::exp(logits[ids[i]] - top) / total;
}

// A step's choices sorted by expert, and the tasks that cover them. Every thread makes the same.
class Plan {
 public:
  // One of an expert's `parts`, each of which takes a share of its layers' panels.
  struct Task {
    Index expert;
    Range rows;  // of the sorted choices
    Index part, parts;

    Range panels(const Layer& layer) const {
      return {layer.panels() * part / parts, layer.panels() * (part + 1) / parts};
    }
  };

  std::vector<Index> choices;  // by row: a place in `ids`
  std::vector<Index> rows;     // by place in `ids`
  std::vector<Task> tasks;

  void make(const Id* ids, Index count, Index experts, Index threads) {
    sort(ids, count, experts);
    Index total = 0;
    for (Index expert = 0; expert < experts; ++expert) total += cost(expert);
    tasks.clear();
    for (Index expert = 0; expert < experts; ++expert) {
      const Index parts = ceil_div(cost(expert) * kTasksPerThread * threads, total);
      for (Index part = 0; part < parts; ++part) tasks.push_back({expert, of(expert), part, parts});
    }
  }

 private:
  static constexpr Index kTasksPerThread = 4;
  static constexpr Index kMemoryBoundRows = 8;  // fewer take as long, to read the weights

  Range of(Index expert) const { return {starts_[expert], starts_[expert + 1]}; }

  Index cost(Index expert) const {
    return of(expert).empty() ? 0 : std::max(of(expert).size(), kMemoryBoundRows);
  }

  // A counting sort, which fills each expert's rows from their end.
  void sort(const Id* ids, Index count, Index experts) {
    starts_.assign(experts + 1, 0);
    for (Index choice = 0; choice < count; ++choice) ++starts_[ids[choice]];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    choices.resize(count);
    rows.resize(count);
    for (Index choice = count - 1; choice >= 0; --choice) {
      rows[choice] = --starts_[ids[choice]];
      choices[rows[choice]] = choice;
    }
  }

  std::vector<Index> starts_;
};

}  // namespace

bool route(const Team& team, const float* logits, Index rows, Index stride, Index experts,
           Index top_k, bool renormalize, Id* ids, float* weights) {
  team.each(rows, [&](Index row) {
    route_row(logits + row * stride, experts, top_k, renormalize, ids + row * top_k,
              weights + row * top_k);
  });
  return true;
}

// All the experts' first layers are dealt out together, and then all their second: two barriers,
// however many experts are busy. A token's experts are added last, in order of id.
bool mix_experts(const Team& team, const Layer* gate_ups, const Layer* downs, Index experts,
                 const float* x, Index rows, Index x_stride, const Id* ids, const float* weights,
                 Index top_k, float* out) {
  const Index count = rows * top_k, width = downs->columns, inner = downs->depth;
  if (!all_within(ids, count, 0, experts)) return false;
  if (count == 0) return true;
  thread_local Plan plan;
  plan.make(ids, count, experts, team.size());
  float* hidden = team.shared<float>(Team::kForKernel, count * (inner + width));
  float* results = hidden + count * inner;

  team.deal(plan.tasks.size(), 1, [&](Index index) {
    const auto& task = plan.tasks[index];
    thread_local Scratch memory;
    float* gathered = memory.take<float>(task.rows.size() * width);
    for (Index i = 0; i < task.rows.size(); ++i) {
      const Index token = plan.choices[task.rows.first + i] / top_k;
      std::copy_n(x + token * x_stride, width, gathered + i * width);
    }
    const Layer& layer = gate_ups[task.expert];
    multiply(Team::alone(), layer, task.panels(layer), {gathered, task.rows.size(), width},
             hidden + task.rows.first * inner);
  });
  team.wait();
  team.deal(plan.tasks.size(), 1, [&](Index index) {
    const auto& task = plan.tasks[index];
    const Layer& layer = downs[task.expert];
    const Rows inputs{hidden + task.rows.first * inner, task.rows.size(), inner};
    multiply(Team::alone(), layer, task.panels(layer), inputs, results + task.rows.first * width);
  });
  team.wait();
  team.each(rows, [&](Index token) {
    float* total = out + token * width;
    std::fill_n(total, width, 0.0f);
    for (Index choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      const float* result = results + plan.rows[choice] * width;
      for (Index d = 0; d < width; ++d) total[d] += weights[choice] * result[d];
    }
  });
  return true;
}

}  // namespace manyrail

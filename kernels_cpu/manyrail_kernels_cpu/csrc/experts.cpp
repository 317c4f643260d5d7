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

// For each expert, the places in `ids` that name it. Every thread works out the same lists.
const std::vector<std::vector<Index>>& choices_by_expert(const Id* ids, Index count,
                                                         Index experts) {
  thread_local std::vector<std::vector<Index>> choices;
  choices.resize(experts);
  for (auto& list : choices) list.clear();
  for (Index choice = 0; choice < count; ++choice) choices[ids[choice]].push_back(choice);
  return choices;
}

}  // namespace

bool route(const Team& team, const float* logits, Index rows, Index stride, Index experts,
           Index top_k, bool renormalize, Id* ids, float* weights) {
  team.each(rows, [&](Index row) {
    route_row(logits + row * stride, experts, top_k, renormalize, ids + row * top_k,
              weights + row * top_k);
  });
  return true;
}

// The whole team takes one expert at a time, so each token's experts are added in order of id.
bool mix_experts(const Team& team, const Layer* gate_ups, const Layer* downs, Index experts,
                 const float* x, Index rows, Index x_stride, const Id* ids, const float* weights,
                 Index top_k, float* out) {
  if (!all_within(ids, rows * top_k, 0, experts)) return false;
  const auto& choices = choices_by_expert(ids, rows * top_k, experts);
  const Index width = downs->columns, inner = downs->depth;
  Index most = 0;
  for (const auto& chosen : choices) most = std::max<Index>(most, chosen.size());
  float* gathered = team.shared<float>(Team::kForKernel, most * (2 * width + inner));
  float *results = gathered + most * width, *hidden = results + most * width;

  team.each(rows, [&](Index row) { std::fill_n(out + row * width, width, 0.0f); });
  for (Index expert = 0; expert < experts; ++expert) {
    const std::vector<Index>& chosen = choices[expert];
    const Index count = chosen.size();
    if (count == 0) continue;
    team.each(count, [&](Index i) {
      std::copy_n(x + chosen[i] / top_k * x_stride, width, gathered + i * width);
    });
    team.wait();
    linear(team, gate_ups + expert, gathered, count, width, hidden);
    team.wait();
    linear(team, downs + expert, hidden, count, inner, results);
    team.wait();
    team.each(count, [&](Index i) {
      float* total = out + chosen[i] / top_k * width;
      for (Index d = 0; d < width; ++d) total[d] += weights[chosen[i]] * results[i * width + d];
    });
  }
  return true;
}

}  // namespace manyrail

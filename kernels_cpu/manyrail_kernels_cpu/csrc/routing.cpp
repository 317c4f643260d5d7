// The routers of MoE layers, which choose each token's experts. One thread does a whole token.
#include <numeric>

#include "kernels.h"
#include "top_k.h"

namespace manyrail {
namespace {

// The first of the highest keys, which becomes NaN so that later calls pass over it. For the few
// experts that a token takes, this mispredicts fewer branches than a heap does.
int32_t take_highest(float* keys, Index count) {
  Vec highest = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) highest = max(highest, load(keys + i, count - i, NAN));
  float* found = std::find(keys, keys + count, max_of_lanes(highest));
  *found = NAN;
  return found - keys;
}

void route_row(const float* logits, Index num_experts, Index top_k, bool renormalize, int32_t* ids,
               float* weights) {
  thread_local Scratch memory;
  float* keys = memory.reserve<float>(num_experts);
  std::transform(logits, logits + num_experts, keys, rank_key);
  for (Index i = 0; i < top_k; ++i) ids[i] = take_highest(keys, num_experts);
  const float max_logit = logits[ids[0]];
  std::sort(ids, ids + top_k);
  double total = 0;
  for (Index i = 0; i < (renormalize ? top_k : num_experts); ++i) {
    total += std::exp(logits[renormalize ? ids[i] : i] - max_logit);
  }
  for (Index i = 0; i < top_k; ++i) weights[i] = std::exp(logits[ids[i]] - max_logit) / total;
}

// A group's score. A group of one expert has that expert's.
float sum_of_best_two(const float* scores, Index count) {
  float best = -kInfinity;
  float second = -kInfinity;
  for (Index i = 0; i < count; ++i) {
    const float score = rank_key(scores[i]);
    second = std::max(second, std::min(best, score));
    best = std::max(best, score);
  }
  return count > 1 ? best + second : best;
}

Vec sqrt_softplus(Vec x) {
  x = softplus(x);
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// The sdk's `GroupedRoute`.
struct GroupedRouter {
  Index num_experts;
  bool is_sigmoid;  // or else a score is `sqrt_softplus`
  const float* bias;
  Index top_k;
  Index num_groups;
  Index top_groups;
  bool renormalize;
  float scale;
  Index num_shared;

  void route(const float* logits, int32_t* ids, float* weights) const {
    thread_local Scratch memory;
    float* scores = memory.reserve<float>(2 * num_experts);
    float* biased = scores + num_experts;
    for (Index i = 0; i < num_experts; i += kLanes) {
      const Index remaining = num_experts - i;
      const Vec logit = load(logits + i, remaining);
      const Vec score = is_sigmoid ? sigmoid(logit) : sqrt_softplus(logit);
      store(scores + i, score, remaining);
      store(biased + i, score + load(bias + i, remaining), remaining);
    }
    choose_experts(biased, ids);

    float total = 0;
    for (Index i = 0; i < top_k; ++i) total += scores[ids[i]];
    const float divisor = renormalize ? total + 1e-20f : 1;
    for (Index i = 0; i < top_k; ++i) weights[i] = scores[ids[i]] / divisor * scale;
    std::iota(ids + top_k, ids + top_k + num_shared, num_experts);
    std::fill_n(weights + top_k, num_shared, 1.0f);
  }

  void choose_experts(const float* biased, int32_t* ids) const {
    thread_local Scratch score_memory;
    thread_local Scratch group_memory;
    const Index group_size = num_experts / num_groups;
    float* group_scores = score_memory.reserve<float>(num_groups + top_groups * group_size);
    int32_t* groups = group_memory.reserve<int32_t>(top_groups);
    for (Index g = 0; g < num_groups; ++g) {
      group_scores[g] = sum_of_best_two(biased + g * group_size, group_size);
    }
    top_indices(group_scores, num_groups, top_groups, groups);

    float* candidates = group_scores + num_groups;  // [top_groups][group_size]
    for (Index i = 0; i < top_groups; ++i) {
      std::copy_n(biased + groups[i] * group_size, group_size, candidates + i * group_size);
    }
    top_indices(candidates, top_groups * group_size, top_k, ids);
    for (Index i = 0; i < top_k; ++i) {
      ids[i] = groups[ids[i] / group_size] * group_size + ids[i] % group_size;
    }
  }
};

}  // namespace

bool route(const ThreadPool& pool, const float* logits, Index rows, Index stride, Index num_experts,
           Index top_k, bool renormalize, int32_t* ids, float* weights) {
  pool.parallel_for(rows, [&](Index row) {
    route_row(logits + row * stride, num_experts, top_k, renormalize, ids + row * top_k,
              weights + row * top_k);
  });
  return true;
}

bool grouped_route(const ThreadPool& pool, const float* logits, Index rows, Index stride,
                   Index num_experts, bool is_sigmoid, const float* bias, Index top_k,
                   Index num_groups, Index top_groups, bool renormalize, float scale,
                   Index num_shared, int32_t* ids, float* weights) {
  const GroupedRouter router{num_experts, is_sigmoid,  bias,  top_k,     num_groups,
                             top_groups,  renormalize, scale, num_shared};
  const Index width = top_k + num_shared;
  pool.parallel_for(rows, [&](Index row) {
    router.route(logits + row * stride, ids + row * width, weights + row * width);
  });
  return true;
}

}  // namespace manyrail

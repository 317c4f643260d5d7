// Sampling and logprobs. One thread does the whole of a row, and none sorts the vocabulary.
#include <functional>
#include <vector>

#include "kernels.h"

namespace manyrail {
namespace {

constexpr Id kNoToken = -1;
constexpr Index kStretch = 64;  // tokens; see `Row::kth_largest_at_least`
constexpr float kLowest = std::numeric_limits<float>::lowest();
// The noise spans less than this, so a token further behind the best cannot be drawn.
constexpr float kNoiseSpan = 27;

struct Candidate {
  float logit;
  Id id;

  bool operator<(const Candidate& other) const {  // likelier, so earlier
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

using Candidates = std::vector<Candidate>;

struct Row {
  const float* logits;
  Index size;

  Vec at(Index i) const { return load(logits + i, size - i, -kInfinity); }

  // NaN if the row holds one.
  float largest() const {
    Vec peaks = splat(-kInfinity);
    Ints unordered{};
    for (Index i = 0; i < size; i += kLanes) {
      const Vec x = at(i);
      peaks = max(peaks, x);
      unordered |= x != x;
    }
    return any(unordered) ? NAN : max_of_lanes(peaks);
  }

  // If k stretches each reach some value, so do k tokens.
  float kth_largest_at_least(Index k) const {
    if (k > size / kStretch) return -kInfinity;
    thread_local std::vector<float> peaks;
    peaks.resize(size / kStretch);
    for (std::size_t s = 0; s < peaks.size(); ++s) {
      peaks[s] = Row{logits + s * kStretch, kStretch}.largest();
    }
    std::nth_element(peaks.begin(), peaks.begin() + k - 1, peaks.end(), std::greater<>());
    return peaks[k - 1];
  }

  // The `count` likeliest tokens, in order. A cheap bound rules most of the others out first.
  const Candidates& likeliest(Index count) const {
    thread_local Candidates found;
    found.clear();
    const float least = kth_largest_at_least(count);
    for (Index i = 0; i < size; i += kLanes) {
      if (!any(at(i) >= least)) continue;
      for (Index id = i; id < std::min(size, i + kLanes); ++id) {
        if (logits[id] >= least) found.push_back({logits[id], Id(id)});
      }
    }
    std::partial_sort(found.begin(), found.begin() + count, found.end());
    return found;
  }
};

// One word of Philox4x32-10 for each of kNoiseTokens tokens. The compiler vectorizes the lanes.
constexpr Index kNoiseTokens = 64;

struct Noise {
  std::uint32_t words[4][kNoiseTokens / 4];

  Noise(Index first_token, const std::uint32_t* stream) {
    auto& [a, b, c, d] = words;
    for (Index i = 0; i < kNoiseTokens / 4; ++i) {
      a[i] = first_token / 4 + i, b[i] = stream[2], c[i] = stream[3], d[i] = 0;
    }
    std::uint32_t key0 = stream[0], key1 = stream[1];
    for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
#pragma omp simd
      for (Index i = 0; i < kNoiseTokens / 4; ++i) {
        const std::uint64_t first = a[i] * std::uint64_t{0xD2511F53};
        const std::uint64_t second = c[i] * std::uint64_t{0xCD9E8D57};
        a[i] = std::uint32_t(second >> 32) ^ b[i] ^ key0, b[i] = second;
        c[i] = std::uint32_t(first >> 32) ^ d[i] ^ key1, d[i] = first;
      }
    }
  }

  static double uniform(std::uint32_t word) { return (word + 0.5) * 0x1p-32; }
  double of(Index token) const { return uniform(words[token % 4][token % kNoiseTokens / 4]); }

  double least() const {
    std::uint32_t least = ~0u;
    for (const auto& row : words) {
      for (const std::uint32_t word : row) least = std::min(least, word);
    }
    return uniform(least);
  }
};

// The tokens of a row that rank no later than `last`, and whose score reaches `least_score`.
struct Kept {
  Row row;
  float top, temperature = 1, least_score = kLowest;
  Candidate last{-kInfinity, 0};

  Vec scores(Vec logits) const { return (logits - top) / temperature; }

  // exp(score) of the tokens from `first` on, and 0 for those that are not kept.
  Vec weights(Index first) const {
    Ints ids;
    for (Index lane = 0; lane < kLanes; ++lane) ids[lane] = lane;
    const Vec logits = row.at(first);
    const Ints ranked =
        (logits > last.logit) | ((logits == last.logit) & (ids <= Id(last.id - first)));
    if (!any(ranked)) return Vec{};
    const Vec score = scores(logits);
    return ranked & (score >= least_score) ? exp(score) : Vec{};
  }

  double total_weight() const {
    double total = 0;
    for (Index start = 0; start < row.size; start += kStretch) {
      Vec sum{};
      for (Index i = start; i < std::min(row.size, start + kStretch); i += kLanes)
        sum += weights(i);
      total += sum_of_lanes(sum);
    }
    return total;
  }

  // Gumbel-max, exponentiated: the largest weight / -log1p(-u) wins. That divisor is at least u,
  // which rules out nearly every stretch of tokens from its peak alone.
  Id draw(const std::uint32_t* stream) const {
    Id winner = kNoToken;
    double best = 0;
    for (Index start = 0; start < row.size; start += kNoiseTokens) {
      const Index end = std::min(row.size, start + kNoiseTokens);
      const float peak = Row{row.logits + start, end - start}.largest();
      const Vec score = scores(splat(peak));
      if (peak < last.logit || score[0] < std::max(least_score, -kNoiseSpan)) continue;
      const Noise noise(start, stream);
      if (exp(score)[0] * 1.001 < best * noise.least()) continue;  // exp is only nearly monotonic
      for (Index first = start; first < end; first += kLanes) {
        const Vec weight = weights(first);
        for (Index id = first; id < std::min(end, first + kLanes); ++id) {
          if (weight[id - first] <= best * noise.of(id)) continue;
          const double ratio = weight[id - first] / -std::log1p(-noise.of(id));
          if (ratio > best) best = ratio, winner = id;
        }
      }
    }
    return winner;
  }
};

struct Filters {
  float temperature, min_p;
  Index top_k;
  float top_p;

  // Top-p never finds its edge. A winner inside the nucleus is the nucleus's own winner; one
  // outside shows that the nucleus lies wholly ahead of it, so the draw is repeated there.
  Id draw(const Row& row, float top, const std::uint32_t* stream) const {
    Kept kept{row, top, temperature, std::max(std::log(min_p), kLowest)};
    if (0 < top_k && top_k < row.size) kept.last = row.likeliest(top_k)[top_k - 1];
    if (top_p >= 1) return kept.draw(stream);
    const double wanted = top_p * kept.total_weight();
    while (true) {
      const Id winner = kept.draw(stream);
      if (winner == kNoToken) return winner;
      kept.last = {row.logits[winner], winner - 1};
      if (const double ahead = kept.total_weight(); ahead == 0 || ahead < wanted) return winner;
    }
  }
};

struct Edits {
  const Id *rows, *ids;
  const float *bias, *repetition, *penalty;
  Index count;

  // Returns the row itself if nothing changes it, and otherwise a changed copy.
  Row apply(Row row, Id index, const std::uint32_t* mask) const {
    const auto [first, end] = std::equal_range(rows, rows + count, index);
    if (!mask && first == end) return row;
    thread_local std::vector<float> copy;
    copy.resize(row.size);
    Words lane_bits;
    for (Index lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
    for (Index i = 0; i < row.size; i += kLanes) {
      const std::uint32_t bits = mask ? mask[i / 32] >> i % 32 : ~0u;
      store(&copy[i], (lane_bits & bits) != 0 ? row.at(i) : splat(-kInfinity), row.size - i);
    }
    for (Index e = first - rows; e < end - rows; ++e) {
      const float x = copy[ids[e]] + bias[e];
      copy[ids[e]] = (x > 0 ? x / repetition[e] : x * repetition[e]) - penalty[e];
    }
    return {copy.data(), row.size};
  }
};

Id choose(const Row& row, float top, const Filters& filters, const std::uint32_t* stream) {
  if (!std::isfinite(top)) return kNoToken;
  if (filters.temperature > 0) return filters.draw(row, top, stream);
  Index i = 0;
  while (!any(row.at(i) == top)) i += kLanes;
  while (row.logits[i] != top) ++i;
  return i;
}

Id rank_of(const Row& row, Id id) {
  const float logit = row.logits[id];
  Id ahead = 0;
  for (Index i = 0; i < id; ++i) ahead += row.logits[i] >= logit;
  for (Index i = id; i < row.size; ++i) ahead += row.logits[i] > logit;
  return ahead + 1;
}

}  // namespace

bool sample(const Team& team, const float* logits, Index rows, Index stride, Index vocab_size,
            const float* temperature, const float* min_p, const Id* top_k, const float* top_p,
            const std::uint32_t* streams, const Id* mask_of_row, const std::uint32_t* mask_bits,
            Index masks, const Id* edit_rows, const Id* edit_ids, const float* bias,
            const float* repetition, const float* penalty, Index count, Id* out) {
  if (!all_within(edit_ids, count, 0, vocab_size)) return false;
  if (mask_of_row && !all_within(mask_of_row, rows, -1, masks)) return false;
  const Edits edits{edit_rows, edit_ids, bias, repetition, penalty, count};
  team.deal(rows, 1, [&](Index r) {
    const bool masked = mask_of_row && mask_of_row[r] >= 0;
    const auto* mask = masked ? mask_bits + mask_of_row[r] * ceil_div(vocab_size, 32) : nullptr;
    const Row raw{logits + r * stride, vocab_size}, row = edits.apply(raw, r, mask);
    float top = raw.largest();  // first, since a mask could hide its NaN
    if (std::isfinite(top) && row.logits != raw.logits) top = row.largest();
    out[r] = choose(row, top, {temperature[r], min_p[r], top_k[r], top_p[r]}, streams + 4 * r);
  });
  return true;
}

bool logprobs(const Team& team, const float* logits, Index rows, Index stride, Index vocab_size,
              const Id* ids, Index count, float* chosen, Id* ranks, Id* top_ids,
              float* top_logprobs) {
  if (!all_within(ids, rows, 0, vocab_size)) return false;
  team.deal(rows, 1, [&](Index r) {
    const Row row{logits + r * stride, vocab_size};
    const float top = row.largest();
    const bool usable = std::isfinite(top);
    const float log_total = usable ? std::log(Kept{row, top}.total_weight()) : NAN;
    chosen[r] = row.logits[ids[r]] - top - log_total;
    ranks[r] = rank_of(row, ids[r]);
    std::fill_n(top_ids + r * count, count, 0);
    std::fill_n(top_logprobs + r * count, count, NAN);
    if (!usable || count == 0) return;
    const Candidates& best = row.likeliest(count);
    for (Index i = 0; i < count; ++i) {
      top_ids[r * count + i] = best[i].id;
      top_logprobs[r * count + i] = best[i].logit - top - log_total;
    }
  });
  return true;
}

}  // namespace manyrail

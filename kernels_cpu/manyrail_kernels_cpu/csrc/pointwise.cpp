// Products and sums of two matrices, which stand in for torch's in a captured graph.
#include <functional>

#include "kernels.h"

namespace manyrail {
namespace {

// A matrix. A stride of 0 broadcasts one row, and a step of 0 one column.
struct Operand {
  const float* data;
  Index stride;
  Index step;  // 0 or 1

  Vec at(Index row, Index column, Index count) const {
    return step ? load(data + row * stride + column, count) : splat(data[row * stride]);
  }
};

template <class Combine>
bool combine_rows(const ThreadPool& pool, Operand a, Operand b, Index rows, Index width, float* out,
                  Combine combine) {
  pool.parallel_for_columns(rows, width, [&](Index row, Range columns) {
    for (Index i = columns.first; i < columns.end; i += kLanes) {
      const Index remaining = width - i;
      const Vec y = combine(a.at(row, i, remaining), b.at(row, i, remaining));
      store(out + row * width + i, y, remaining);
    }
  });
  return true;
}

}  // namespace

bool multiply_rows(const ThreadPool& pool, const float* a, Index a_stride, Index a_step,
                   const float* b, Index b_stride, Index b_step, Index rows, Index width,
                   float* out) {
  return combine_rows(pool, {a, a_stride, a_step}, {b, b_stride, b_step}, rows, width, out,
                      std::multiplies<>());
}

bool add_rows(const ThreadPool& pool, const float* a, Index a_stride, Index a_step, const float* b,
              Index b_stride, Index b_step, Index rows, Index width, float* out) {
  return combine_rows(pool, {a, a_stride, a_step}, {b, b_stride, b_step}, rows, width, out,
                      std::plus<>());
}

}  // namespace manyrail

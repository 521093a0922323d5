// Products of matrices small enough to stay in cache, on the CPU. Call inside with_simd.
#pragma once

#include <vector>

#include "common/portable.h"

namespace raygrid {

// A product's rows are padded to a multiple of this.
constexpr int kRowMultiple = 8;

// Zero at first, and row-major with rows that start on a cache line.
template <class Real>
class Matrix {
 public:
  Matrix(int rows, int columns)
      : columns_(round_up(columns, kTile)),
        lines_(static_cast<size_t>(rows) * columns_ * sizeof(Real) / sizeof(Line)) {}

  [[nodiscard]] int columns() const { return columns_; }
  Real* operator[](int64_t row) { return reinterpret_cast<Real*>(lines_.data()) + row * columns_; }
  const Real* operator[](int64_t row) const {
    return reinterpret_cast<const Real*>(lines_.data()) + row * columns_;
  }

 private:
  struct alignas(64) Line {
    Real values[64 / sizeof(Real)];
  };

  int columns_;
  std::vector<Line> lines_;
};

// result[m][n] (+)= sum over k of left[m * row_step + k * depth_step] * right[k][n]
template <class Real>
struct MatrixProduct {
  const Real* left;
  int64_t row_step;
  int64_t depth_step;
  const Matrix<Real>& right;
  Matrix<Real>& result;
  int rows;
  int depth;
  bool accumulate;

  template <int Bytes, int Rows, int Vectors>
  void columns_from(int column) const {
    using Vector __attribute__((vector_size(Bytes), may_alias)) = Real;
    const int64_t right_step = right.columns();
    for (int m = 0; m < rows; m += Rows) {
      Vector sums[Rows][Vectors] = {};
      const Real* factors = left + m * row_step;
      const Real* line = right[0] + column;
      for (int k = 0; k < depth; ++k, factors += depth_step, line += right_step) {
        RAYGRID_UNROLL
        for (int r = 0; r < Rows; ++r) {
          RAYGRID_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            sums[r][v] += factors[r * row_step] * reinterpret_cast<const Vector*>(line)[v];
          }
        }
      }
      RAYGRID_UNROLL
      for (int r = 0; r < Rows; ++r) {
        auto* target = reinterpret_cast<Vector*>(result[m + r] + column);
        RAYGRID_UNROLL
        for (int v = 0; v < Vectors; ++v)
          target[v] = accumulate ? target[v] + sums[r][v] : sums[r][v];
      }
    }
  }

  // Blocks are as large as the vector registers allow: 32 with AVX-512, otherwise 16.
  template <int Bytes>
  void run(int columns) const {
    constexpr int kLanes = Bytes / sizeof(Real);
    int column = 0;
    if constexpr (Bytes == 64) {
      for (; column + 4 * kLanes <= columns; column += 4 * kLanes)
        columns_from<Bytes, 4, 4>(column);
    }
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes) columns_from<Bytes, 4, 2>(column);
    if constexpr (kLanes == kTile) {
      if (column < columns) columns_from<Bytes, kRowMultiple, 1>(column);
    }
  }
};

}  // namespace raygrid

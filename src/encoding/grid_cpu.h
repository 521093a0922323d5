#pragma once

#include "encoding/grid.h"

namespace raygrid {

// The corners of a batch of points on one level. Computing every index before reading the table
// lets the indexing vectorise, and lets the cache misses of the reads overlap.
template <int Dim, class Real, int Size>
struct CornerBatch {
  static constexpr int kCorners = 1 << Dim;

  uint32_t rows[kCorners][Size];
  Real weights[kCorners][Size];

  // cell_of(i) gives point i's GridCell.
  template <class CellOf>
  void find(const GridLevel level, int count, const CellOf& cell_of) {
    uint32_t highest = 0;
    for (int i = 0; i < count; ++i) {
      const auto cell = cell_of(i);
      const auto found = cell.template rows<1, true>(level);
      RAYGRID_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        rows[corner][i] = found[corner];
        weights[corner][i] = cell.weight(corner);
        highest = greater(found[corner] - level.first_row, highest);
      }
    }
    for (int i = 0; highest >= level.rows && i < count * kCorners; ++i) {
      uint32_t& row = rows[i % kCorners][i / kCorners];
      row = (row - level.first_row) % level.rows + level.first_row;
    }
  }
};

}  // namespace raygrid

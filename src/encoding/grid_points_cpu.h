// Takes a query's points through a level in batches, for the CPU's gather and scatter.
#pragma once

#include "common/cpu.h"
#include "encoding/grid_cpu.h"

namespace raygrid {

// Each SIMD instruction set needs its own copy of a kernel, so only 2-D and 3-D float32 get them.
template <class Kernel>
constexpr bool kIsTuned =
    std::is_same_v<typename Kernel::T, float> && (Kernel::kDim == 2 || Kernel::kDim == 3);

// The untuned kernels are five sixths of the total, and would take minutes to optimise fully.
template <class Body>
#ifndef __clang__
__attribute__((optimize("O1"), flatten))
#endif
void run_lightly_optimised(const Body& body) {
  body();
}

template <class Kernel, class Body>
void run_tuned(const Body& body) {
  if constexpr (kIsTuned<Kernel>) {
    with_simd([&](auto /*bytes*/) { body(); });
  } else {
    run_lightly_optimised(body);
  }
}

constexpr int kPointBatch = 64;

template <int Dim, class W>
struct LocatedPoints {
  CornerBatch<Dim, PrimalOf<W>, kPointBatch> corners;
  bool inside[kPointBatch];
};

// Finding a point's corners is most of the code, and depends on neither the table's dtype nor its
// feature count. It is therefore compiled once, apart from the kernels.
template <int Dim, class W>
struct PointLocator {
  GridKernel<Dim, 1, PrimalOf<W>, W> kernel;

  void find(int level_index, int64_t first, int count, LocatedPoints<Dim, W>& found) const;

  // Calls take(point, inside, corners, its place among them) for points [begin, end).
  template <class Take>
  void for_each(int level, int64_t begin, int64_t end, const Take& take) const {
    LocatedPoints<Dim, W> found;
    for (int64_t first = begin; first < end; first += kPointBatch) {
      const auto count = static_cast<int>(lesser<int64_t>(kPointBatch, end - first));
      find(level, first, count, found);
      for (int i = 0; i < count; ++i) take(first + i, found.inside[i], found.corners, i);
    }
  }
};

template <class Kernel>
using LocatorOf = PointLocator<Kernel::kDim, typename Kernel::W>;

}  // namespace raygrid

#include "attention/quadtree.h"
#include "attention/team_cpu.h"

namespace raygrid {
namespace attention {
namespace {

struct LevelTeams : ThreadTeams {
  template <class T>
  static void transpose(Context& context, const Transposes<T>& all) {
    for (const auto& map : all.maps)
      transpose(context, map.source, all.batches, all.rows, map.columns, map.target);
  }

  template <class T>
  static void transpose(Context& context, const T* source, int64_t batches, int rows, int columns,
                        RealOf<T>* target) {
    constexpr int kStrip = 16;
    const int strips = divide_up(columns, kStrip);
    parallel_ranges(context, batches * strips, 16, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t matrix = i / strips * rows * columns;
        const int64_t first = i % strips * kStrip;
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t column = first; column < lesser<int64_t>(first + kStrip, columns);
               ++column) {
            target[matrix + column * rows + row] =
                static_cast<RealOf<T>>(source[matrix + row * columns + column]);
          }
        }
      }
    });
  }
};

template <class Outputs>
void run(Context& context, const QuadTreeLevel& level, const Outputs& outputs) {
  require(level.dim >= 1 && level.keep >= 0,
          "the head size must be at least 1, and keep at least 0");
  for (const MapSize size : {level.query_size, level.key_size}) {
    require(int64_t{size.height} * size.width < 1 << 29, "a map has fewer than 2^29 cells");
  }
  require(level.parent_kept != nullptr || level.parent_probabilities.data == nullptr,
          "the parent's probabilities need its kept keys");
  require(level.taps.data == nullptr || (level.query_size.height == level.key_size.height &&
                                         level.query_size.width == level.key_size.width),
          "taps need queries and values of one size");
  RAYGRID_RETURN_ON_CUDA(context, run_level_cuda(context, level, outputs));
  run_level<LevelTeams>(context, level, outputs);
}

}  // namespace
}  // namespace attention

void quadtree_level(Context& context, const QuadTreeLevel& level, const QuadTreeResults& results) {
  attention::run(context, level, results);
}

void quadtree_level_backward(Context& context, const QuadTreeLevel& level,
                             const QuadTreeGradients& gradients) {
  attention::run(context, level, gradients);
}

}  // namespace raygrid

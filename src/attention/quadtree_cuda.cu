#include "attention/quadtree.h"
#include "attention/team_cuda.cuh"

namespace raygrid::attention {
namespace {

constexpr int kSide = 32;
constexpr int kTransposeWarps = 4;

template <class T>
__global__ void transpose_kernel(const __grid_constant__ Transposes<T> all) {
  __shared__ RealOf<T> square[kSide][kSide + 1];
  const auto [source, columns, target] = all.maps[blockIdx.y];
  const int rows = all.rows;
  const unsigned down = divide_up(rows, kSide);
  const unsigned across = divide_up(columns, kSide);
  if (blockIdx.x >= all.batches * down * across) return;
  const int64_t matrix = int64_t{blockIdx.x / down / across} * rows * columns;
  const auto top = static_cast<int>(blockIdx.x % down * kSide);
  const auto left = static_cast<int>(blockIdx.x / down % across * kSide);
  const int lane = lane_index();
  RAYGRID_UNROLL
  for (int step = 0; step < kSide / kTransposeWarps; ++step) {
    const int i = step * kTransposeWarps + warp_index();
    if (top + i < rows && left + lane < columns) {
      square[i][lane] =
          static_cast<RealOf<T>>(source[matrix + int64_t{top + i} * columns + left + lane]);
    }
  }
  __syncthreads();
  for (int i = warp_index(); i < kSide; i += kTransposeWarps) {
    if (left + i < columns && top + lane < rows)
      target[matrix + int64_t{left + i} * rows + top + lane] = square[lane][i];
  }
}

struct LevelTeams : WarpTeams {
  template <class T>
  static void transpose(Context& context, const Transposes<T>& all) {
    int columns = 0;
    for (const auto& map : all.maps) columns = greater(columns, map.columns);
    const int64_t blocks = all.batches * divide_up(all.rows, kSide) * divide_up(columns, kSide);
    launch(context, transpose_kernel<T>, {blocks, kTransposeWarps * kWarpSize, 0, 3}, all);
  }
};

}  // namespace

void run_level_cuda(Context& context, const QuadTreeLevel& level, const QuadTreeResults& results) {
  run_level<LevelTeams>(context, level, results);
}

void run_level_cuda(Context& context, const QuadTreeLevel& level,
                    const QuadTreeGradients& gradients) {
  run_level<LevelTeams>(context, level, gradients);
}

}  // namespace raygrid::attention

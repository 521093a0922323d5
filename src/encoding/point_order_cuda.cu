// A counting sort along a Morton curve. Whether it runs is decided on the device.
#include <bit>

#include "common/cuda.cuh"
#include "common/scan.h"
#include "encoding/point_order.cuh"

namespace raygrid {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMinPoints = 1 << 19;
constexpr int kMaxKeyBits = 21;

struct Sort {
  const float* positions;
  int count;
  int dim;
  int axis_bits;
  int* scattered;
  int* bin_ends;
  int* ranks;
  int* indices;

  [[nodiscard]] RAYGRID_DEVICE int key(int64_t point) const {
    const auto side = static_cast<float>(1 << axis_bits);
    int code = 0;
    for (int d = 0; d < dim; ++d) {
      const auto cell = static_cast<int>(clamp(positions[point * dim + d] * side, 0.0F, side - 1));
      for (int bit = 0; bit < axis_bits; ++bit) code |= ((cell >> bit) & 1) << (bit * dim + d);
    }
    return code;
  }
};

// Samples pairs of consecutive points. If most are close, as along rays, no sort is needed.
__global__ void decide_kernel(Sort sort) {
  constexpr float kFar = 1.0F / 16;
  const int64_t point = int64_t{threadIdx.x} * (((sort.count - 2) / kThreads - 1) | 1);
  const float* pair = sort.positions + point * sort.dim;
  bool far = false;
  for (int d = 0; d < sort.dim; ++d) far |= fabsf(pair[d] - pair[d + sort.dim]) > kFar;
  const int far_pairs = __syncthreads_count(static_cast<int>(far));
  if (threadIdx.x == 0) *sort.scattered = far_pairs > kThreads / 2 ? 1 : 0;
}

__global__ void count_kernel(Sort sort) {
  if (*sort.scattered == 0) return;
  for (int64_t i = thread_index(); i < sort.count; i += thread_count()) {
    sort.ranks[i] = atomicAdd(sort.bin_ends + sort.key(i), 1);
  }
}

__global__ void place_kernel(Sort sort) {
  if (*sort.scattered == 0) return;
  for (int64_t i = thread_index(); i < sort.count; i += thread_count()) {
    sort.indices[sort.bin_ends[sort.key(i)] - 1 - sort.ranks[i]] = static_cast<int>(i);
  }
}

}  // namespace

PointOrder order_points(Context& context, int dim, const GridQuery& query) {
  if (query.count < kMinPoints || query.count > INT32_MAX || dim > 3 || query.deterministic ||
      query.level_major || query.live_count != nullptr ||
      query.positions.dtype != DType::kFloat32) {
    return {};
  }
  const auto count_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(query.count)));
  const int axis_bits = lesser(count_bits, kMaxKeyBits) / dim;
  const int64_t bins = int64_t{1} << (axis_bits * dim);
  const Sort sort{static_cast<const float*>(query.positions.data),
                  static_cast<int>(query.count),
                  dim,
                  axis_bits,
                  context.scratch<int>(1),
                  context.scratch<int>(bins),
                  context.scratch<int>(query.count),
                  context.scratch<int>(query.count)};
  const LaunchShape shape =
      resident_blocks(count_kernel, divide_up(query.count, kThreads), kThreads);
  fill_zero(context, sort.bin_ends, bins);
  launch(context, decide_kernel, {1, kThreads}, sort);
  launch(context, count_kernel, shape, sort);
  running_totals(context, sort.bin_ends, bins);
  launch(context, place_kernel, shape, sort);
  return {sort.indices, sort.scattered};
}

}  // namespace raygrid

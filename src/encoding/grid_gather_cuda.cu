// The grid kernels that read the table. Two neighbouring threads share each point.
#include "common/cuda.cuh"
#include "encoding/grid.h"
#include "encoding/point_order.cuh"

namespace raygrid {
namespace {

constexpr int kThreads = 256;
constexpr int kPoints = kThreads / 2;

// A block takes as many channels as fill one 32-byte sector of a point's output.
template <class Kernel>
constexpr int kGroup = lesser<int>(8, 32 / (Kernel::kWidth * sizeof(typename Kernel::T)));

// The blocks for all levels of the same points run together. Coarse levels are bound by
// instructions and fine ones by the L2 cache, so their costs overlap.
template <class Kernel, class T = typename Kernel::T>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ Kernel kernel, PointOrder order,
                  const T* __restrict__ table, T* __restrict__ encoded) {
  constexpr int kChannels = kGroup<Kernel>;
  constexpr int kWarpPoints = kWarpSize / 2;
  __shared__ Packet<T, Kernel::kWidth> staged[kThreads / kWarpSize][kWarpPoints][kChannels + 1];
  auto& rows = staged[warp_index()];
  const int groups = divide_up(kernel.channels(), kChannels);
  const int64_t first_place = int64_t{blockIdx.x / groups} * kPoints + warp_index() * kWarpPoints;
  const int first_channel = static_cast<int>(blockIdx.x % groups) * kChannels;
  const int channels = lesser(kChannels, kernel.channels() - first_channel);
  const int side = lane_index() % 2;
  const int64_t place = lesser(first_place + lane_index() / 2, kernel.count - 1);
  const int* indices = order.indices_or_null();
  const int64_t index = indices != nullptr ? indices[place] : place;
  const auto point = kernel.point(index);

  constexpr int kInFlight = Kernel::kDim <= 3 ? 2 : 1;
#pragma unroll kInFlight
  for (int c = 0; c < channels; ++c) {
    typename Kernel::Values sum{};
    if (point.inside) {
      sum = kernel.template interpolate<2>(point, kernel.channel(first_channel + c), table, side);
    }
#pragma unroll
    for (int f = 0; f < Kernel::kWidth; ++f) sum[f] += __shfl_xor_sync(kAllLanes, sum[f], 1);
    if (side == 0) rows[lane_index() / 2][c] = Kernel::narrow(sum);
  }
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kWarpPoints * kChannels; first += kWarpSize) {
    const int row = (first + lane_index()) / kChannels;
    const int c = lane_index() % kChannels;
    const int64_t target = __shfl_sync(kAllLanes, index, 2 * row);
    if (row < kWarpPoints && first_place + row < kernel.count && c < channels) {
      const auto where = kernel.channel(first_channel + c);
      store_packet(encoded + kernel.encoded_index(target, where), rows[row][c]);
    }
  }
}

template <class Kernel, class T = typename Kernel::T>
__global__ void __launch_bounds__(kThreads)
    position_gradient_kernel(const __grid_constant__ Kernel kernel, const T* __restrict__ table,
                             const T* __restrict__ encoded_gradient,
                             typename Kernel::Real* __restrict__ result) {
  const int64_t index = thread_index() / 2;
  const int side = lane_index() % 2;
  const auto sum = kernel.template position_gradient<2>(lesser(index, kernel.count - 1), table,
                                                        encoded_gradient, side);
#pragma unroll
  for (int d = 0; d < Kernel::kDim; ++d) {
    const auto both = sum[d] + __shfl_xor_sync(kAllLanes, sum[d], 1);
    if (side == 0 && index < kernel.count) result[index * Kernel::kDim + d] = both;
  }
}

}  // namespace

void grid_gather_cuda(Context& context, const GridLayout& layout, const GridQuery& query,
                      ConstArray table, Array encoded) {
  with_grid_kernel(layout, query, table.dtype, [&]<class Kernel>(const Kernel& kernel) {
    using T = typename Kernel::T;
    const int64_t blocks =
        divide_up(query.count, kPoints) * divide_up(kernel.channels(), kGroup<Kernel>);
    launch(context, gather_kernel<Kernel>, {blocks, kThreads}, kernel,
           order_points(context, layout.dim, query), data_as<T>(table), data_as<T>(encoded));
  });
}

void grid_position_gradient_cuda(Context& context, const GridLayout& layout, const GridQuery& query,
                                 ConstArray table, ConstArray encoded_gradient,
                                 Array position_gradient) {
  with_grid_kernel(layout, query, table.dtype, [&]<class Kernel>(const Kernel& kernel) {
    using T = typename Kernel::T;
    launch(context, position_gradient_kernel<Kernel>, {divide_up(query.count, kPoints), kThreads},
           kernel, data_as<T>(table), data_as<T>(encoded_gradient),
           data_as<typename Kernel::Real>(position_gradient));
  });
}

}  // namespace raygrid

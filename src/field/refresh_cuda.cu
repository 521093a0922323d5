#include "field/network.cuh"
#include "field/refresh.h"

namespace raygrid {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

template <class Net>
using Memory = EvaluationMemory<Net, 2, kWarps>;

// A warp takes a brick at a time, half of it in each pass.
template <class Net>
__global__ void __launch_bounds__(kThreads, 4)
    sample_density_kernel(const __grid_constant__ DeviceField network, Refresh refresh,
                          DensityTotals* totals) {
  auto& memory = block_memory<Memory<Net>>();
  const PackedWeights weights = memory.weights.fill(network.weights);
  auto& samples = memory.samples[warp_index()];
  const OccupancyGeometry& grid = network.field.marcher.grid();
  float sum = 0;
  float cells = 0;
  for (auto brick = static_cast<int>(thread_index() / kWarpSize); brick < grid.brick_count();
       brick += static_cast<int>(thread_count() / kWarpSize)) {
    Cell cell = grid.cell_of_brick(brick, lane_index());
    float value = refresh.stored(grid, cell);
    const Cell second_cell{cell.level, cell.x + 2, cell.y, cell.z};
    const float second_value = refresh.stored(grid, second_cell);
    const bool visited = refresh.visits(brick);
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass, cell = second_cell, value = second_value) {
      const bool usable = value >= 0;
      if (visited && __any_sync(kAllLanes, usable)) {
        if (usable) samples.encode(network, refresh.position(network.field, cell));
        samples.template evaluate<false>(weights);
        if (usable)
          value = refresh.update(grid, cell, value, samples.rows[lane_index()].raw.density);
      }
      sum += usable ? value : 0;
      cells += usable ? 1 : 0;
    }
  }
  sum = group_sum(WarpLanes<kWarpSize>{}, sum);
  cells = group_sum(WarpLanes<kWarpSize>{}, cells);
  if (lane_index() == 0) atomic_add(&totals->sum, Packet<float, 2>{{sum, cells}});
}

__global__ void threshold_kernel(Refresh refresh, DensityTotals* totals) {
  refresh.choose_threshold(*totals);
}

}  // namespace

void sample_density_cuda(Context& context, const FieldModel& model, const Refresh& refresh,
                         DensityTotals* totals) {
  const int64_t blocks = divide_up(brick_count(model.occupancy), kWarps);
  fill_zero(context, totals, 1);
  with_field_net(model.config, [&]<class Net>(Net net) {
    const auto kernel = sample_density_kernel<Net>;
    launch(context, kernel, resident_blocks(kernel, blocks, kThreads, sizeof(Memory<Net>)),
           DeviceField(context, model, net), refresh, totals);
  });
  launch(context, threshold_kernel, {1, 1}, refresh, totals);
}

}  // namespace raygrid

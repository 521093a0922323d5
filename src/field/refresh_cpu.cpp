#include "common/cpu.h"
#include "field/network_cpu.h"
#include "field/refresh.h"

namespace raygrid {
namespace {

template <int Bytes, class Net>
void sample_brick(CpuBatch<Net>& batch, const Refresh& refresh, int brick, DensityTotals& totals) {
  const Field& field = batch.network.field;
  const OccupancyGeometry& grid = field.marcher.grid();
  const bool visited = refresh.visits(brick);
  Cell cells[kBrickCells];
  Vec3 positions[kBrickCells];
  int count = 0;
  for (int bit = 0; bit < kBrickCells; ++bit) {
    const Cell cell = grid.cell_of_brick(brick, bit);
    const float old = refresh.stored(grid, cell);
    if (old < 0) continue;
    totals.cells += 1;
    if (visited) {
      cells[count] = cell;
      positions[count++] = refresh.position(field, cell);
    } else {
      totals.sum += old;
    }
  }
  batch.encode(count, positions);
  batch.template run_through<Bytes>(Net::kDensityOut, count);
  for (int i = 0; i < count; ++i) {
    totals.sum +=
        refresh.update(grid, cells[i], refresh.stored(grid, cells[i]), batch.raw(i).density);
  }
}

template <class Net>
void sample_density_cpu(Context& context, const CpuNetwork<Net>& network, const Refresh& refresh,
                        DensityTotals* totals) {
  constexpr int kRun = 64;  // Threads take turns at runs of bricks, since levels differ in cost.
  const int bricks = network.field.marcher.grid().brick_count();
  const int parts = context.threads();
  std::vector<DensityTotals> runs(divide_up(bricks, kRun));
  parallel_ranges(context, parts, 1, [&](int64_t begin, int64_t end) {
    CpuBatch<Net> batch(network);
    for (int run = 0; run * kRun < bricks; ++run) {
      if (run % parts < begin || run % parts >= end) continue;
      with_simd([&]<int Bytes>(Constant<Bytes>) {
        DensityTotals own{};
        for (int brick = run * kRun; brick < lesser((run + 1) * kRun, bricks); ++brick) {
          sample_brick<Bytes>(batch, refresh, brick, own);
        }
        runs[run] = own;
      });
    }
  });
  *totals = {};
  for (const DensityTotals& run : runs) {
    totals->sum += run.sum;
    totals->cells += run.cells;
  }
  refresh.choose_threshold(*totals);
}

void sample_density(Context& context, const FieldModel& model, const Refresh& refresh,
                    DensityTotals* totals) {
  RAYGRID_RETURN_ON_CUDA(context, sample_density_cuda(context, model, refresh, totals));
  with_field_net(model.config, [&]<class Net>(Net) {
    sample_density_cpu(context, CpuNetwork<Net>(model), refresh, totals);
  });
}

}  // namespace

void field_refresh_occupancy(Context& context, const FieldModel& model,
                             const RefreshSettings& settings, const TrainingState* state,
                             float* density) {
  require(settings.empty_period >= 1, "empty_period must be positive");
  auto* totals = context.scratch<DensityTotals>(1);
  sample_density(context, model, {settings, state, model.bricks, density}, totals);
  pack_occupancy(context, model.occupancy, density, &totals->threshold, model.bricks);
}

}  // namespace raygrid

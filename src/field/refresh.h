// The refresh of a field's occupancy grid (Mueller et al., 2022), for one brick and one cell.
#pragma once

#include "common/random.h"
#include "field/model.h"

namespace raygrid {

constexpr int kBrickCells = 64;

struct DensityTotals {
  float sum;
  float cells;
  float threshold;
};

struct Refresh {
  RefreshSettings settings;
  const TrainingState* state;
  const uint64_t* bricks;
  float* density;

  [[nodiscard]] RAYGRID_HD bool visits(int brick) const {
    if (state->step <= settings.warmup_steps || bricks[brick] != 0) return true;
    return Random(settings.seed + 1, state->step, brick).below(settings.empty_period) == 0;
  }

  // Negative for a cell that is never occupied.
  [[nodiscard]] RAYGRID_HD float stored(const OccupancyGeometry& grid, Cell cell) const {
    return grid.holds(cell) ? density[grid.cell_index(cell)] : -1;
  }

  [[nodiscard]] RAYGRID_HD Vec3 position(const Field& field, Cell cell) const {
    const OccupancyGeometry& grid = field.marcher.grid();
    Random random(settings.seed + 2, state->step, static_cast<uint32_t>(grid.cell_index(cell)));
    return field.encoded_position(grid.to_world(grid.point_in(cell, random.uniform3())));
  }

  [[nodiscard]] RAYGRID_HD float update(const OccupancyGeometry& grid, Cell cell, float old,
                                        float raw) const {
    return density[grid.cell_index(cell)] = greater(density_of(raw), old * settings.decay);
  }

  // Just under the mean, so that a field that is still faint everywhere is not emptied.
  RAYGRID_HD void choose_threshold(DensityTotals& totals) const {
    totals.threshold = lesser(0.99F * totals.sum / greater(totals.cells, 1.0F), settings.threshold);
  }
};

void sample_density_cuda(Context& context, const FieldModel& model, const Refresh& refresh,
                         DensityTotals* totals);

}  // namespace raygrid

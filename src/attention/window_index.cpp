// The window order of Bai et al., "Qwen2.5-VL Technical Report" (2025). A cell's place in it has a
// closed form, so each thread writes its own without synchronising.
#include <vector>

#include "common/for_each.h"
#include "raygrid/attention.h"

namespace raygrid {
namespace {

// Consecutive frames of one size, in cells.
struct FrameRun {
  int height;
  int width;
  int first_cell;
  int first_window;
  int first_frame;
};

struct Plan {
  std::vector<FrameRun> runs;
  WindowCounts totals;
};

Plan plan_for(const WindowGrids& in) {
  require(in.merge >= 1 && in.merge < 1 << 15, "merge_size must be from 1 to 32767, not ",
          in.merge);
  require(in.window >= 1, "window must be at least 1 cell, not ", in.window);
  require(in.tokens_a_cell >= 1, "a cell must have at least 1 token, not ", in.tokens_a_cell);
  Plan plan;
  auto& [cells, windows, frames] = plan.totals;
  for (int64_t row = 0; row < in.count; ++row) {
    const int64_t* grid = in.grids + 3 * row;
    const auto check = [&](bool condition, const auto&... fault) {
      require(condition, "grid_thw[", row, "] is [", grid[0], ", ", grid[1], ", ", grid[2], "], ",
              fault...);
    };
    check(grid[0] >= 0 && grid[1] >= 0 && grid[2] >= 0, "which has a negative size");
    check(!in.whole_cells || (grid[1] % in.merge == 0 && grid[2] % in.merge == 0),
          "whose height and width must be multiples of merge_size ", in.merge);
    const int64_t height = grid[1] / in.merge;
    const int64_t width = grid[2] / in.merge;
    const double added =
        static_cast<double>(grid[0]) * static_cast<double>(height) * static_cast<double>(width);
    check((static_cast<double>(cells) + added) * in.tokens_a_cell < 0x1p31,
          "which brings the tokens to 2^31 or more");
    if (added == 0) continue;
    if (plan.runs.empty() || plan.runs.back().height != height || plan.runs.back().width != width) {
      plan.runs.push_back({static_cast<int>(height), static_cast<int>(width),
                           static_cast<int>(cells), static_cast<int>(windows),
                           static_cast<int>(frames)});
    }
    cells += grid[0] * height * width;
    windows += grid[0] * divide_up(height, in.window) * divide_up(width, in.window);
    frames += grid[0];
  }
  return plan;
}

// The runs are passed as a kernel argument: no copy is waited for, and a CUDA graph can capture it.
template <int Capacity>
struct PlaceCells {
  WindowGrids grids;
  WindowOrder order;
  WindowCounts totals;
  int run_count;
  FrameRun runs[Capacity];

  RAYGRID_HD void operator()(int64_t offset) const {
    const int cell = runs[0].first_cell + static_cast<int>(offset);
    const int unit = grids.tokens_a_cell;
    if (cell == totals.cells) {
      order.window_starts[totals.windows] = cell * unit;
      if (order.frame_starts != nullptr) order.frame_starts[totals.frames] = cell * unit;
      return;
    }
    const FrameRun run = run_with(cell);
    const int side = lesser(grids.window, greater(run.height, run.width));
    const int frame = (cell - run.first_cell) / (run.height * run.width);
    const int in_frame = (cell - run.first_cell) % (run.height * run.width);
    const int y = in_frame / run.width;
    const int x = in_frame % run.width;
    const int top = y - y % side;
    const int left = x - x % side;
    const int place = cell - in_frame + top * run.width + left * lesser(side, run.height - top) +
                      (y - top) * lesser(side, run.width - left) + (x - left);
    order.index[place] = cell;
    if (y == top && x == left) {
      const int across = (run.width - 1) / side + 1;
      const int down = (run.height - 1) / side + 1;
      order.window_starts[run.first_window + (frame * down + y / side) * across + x / side] =
          place * unit;
    }
    if (order.inverse == nullptr) return;
    order.inverse[cell] = place;
    if (in_frame == 0) order.frame_starts[run.first_frame + frame] = cell * unit;
    const int64_t merge = grids.merge;
    for (int i = 0; i < merge * merge; ++i) {
      const Packet<int64_t, 2> patch{{y * merge + i / grids.merge, x * merge + i % grids.merge}};
      store_packet(order.positions + 2 * (place * merge * merge + i), patch);
    }
  }

 private:
  [[nodiscard]] RAYGRID_HD FrameRun run_with(int cell) const {
    int low = 0;
    for (int high = run_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (runs[middle].first_cell <= cell ? low : high) = middle;
    }
    return runs[low];
  }
};

template <int Capacity>
void place_cells(Context& context, const WindowGrids& grids, const WindowOrder& order,
                 const Plan& plan) {
  const auto count = static_cast<int64_t>(plan.runs.size());
  for (int64_t first = 0; first < greater<int64_t>(count, 1); first += Capacity) {
    PlaceCells<Capacity> body{
        grids, order, plan.totals, static_cast<int>(lesser<int64_t>(count - first, Capacity)), {}};
    for (int i = 0; i < body.run_count; ++i) body.runs[i] = plan.runs[first + i];
    // One thread beyond the last cell closes the lists of starts.
    const int64_t end =
        first + Capacity < count ? plan.runs[first + Capacity].first_cell : plan.totals.cells + 1;
    for_each(context, end - body.runs[0].first_cell, body);
  }
}

}  // namespace

WindowCounts count_windows(const WindowGrids& grids) { return plan_for(grids).totals; }

void window_index(Context& context, const WindowGrids& grids, const WindowOrder& order) {
  const Plan plan = plan_for(grids);
  if (plan.runs.size() <= 48) return place_cells<48>(context, grids, order, plan);
  place_cells<1024>(context, grids, order, plan);
}

}  // namespace raygrid

// Ray marching through a multiscale occupancy grid, after Müller et al., "Instant Neural Graphics
// Primitives with a Multiresolution Hash Encoding" (2022). A ray is cut into a fixed sequence of
// steps, and a step is a sample if its midpoint lies in an occupied cell. Steps are independent, so
// lanes may test many at once, or one thread may skip empty space, with the same result.
#pragma once

#include "common/check.h"
#include "common/lanes.h"
#include "march/geometry.h"
#include "march/occupancy.h"

namespace raygrid {

// Step numbers must be exact as floats.
constexpr int kMaxSteps = 1 << 24;

struct RayPath {
  Vec3 origin;  // In grid space, as is the direction.
  Vec3 direction;
  float t_first;
  float t_last;
  float t_knee;        // Where steps begin to grow.
  float linear_steps;  // The steps before that.
  float jitter;
  int steps;
};

struct Segment {
  float start;
  float end;

  [[nodiscard]] RAYGRID_HD float middle() const { return 0.5F * (start + end); }
};

class Marcher {
 public:
  Marcher(const OccupancyLayout& layout, const uint64_t* bricks, Stepping stepping)
      : grid_(layout),
        bricks_(bricks),
        step_(stepping.step),
        inverse_step_(1 / stepping.step),
        knee_(stepping.cone > 0 ? stepping.step / stepping.cone : INFINITY),
        log2_growth_(static_cast<float>(std::log1p(double{stepping.cone}) / std::log(2.0))) {
    require(stepping.step > 0 && is_finite(stepping.step), "step must be positive, not ",
            stepping.step);
    require(stepping.cone >= 0 && stepping.cone <= 1, "cone must be 0 to 1, not ", stepping.cone);
  }

  [[nodiscard]] RAYGRID_HD const OccupancyGeometry& grid() const { return grid_; }

  [[nodiscard]] RAYGRID_HD RayPath begin(Vec3 origin, Vec3 direction, Span<float> range,
                                         float jitter) const {
    RayPath path;
    path.origin = (origin - grid_.centre) / grid_.half_size;
    path.direction = direction / grid_.half_size;
    const float reach = power_of_two(grid_.levels - 1);
    const Vec3 high{reach, reach, reach};
    range = clip_to_box(path.origin, path.direction, high * -1.0F, high, range);
    path.t_first = range.near;
    path.t_last = range.far;
    path.t_knee = greater(knee_, range.near);
    path.linear_steps = (path.t_knee - range.near) * inverse_step_;
    path.jitter = clamp(jitter, 0.0F, 1.0F);
    // The slack keeps rounding from adding a sliver of a step at the end.
    const float steps = std::ceil(steps_until(path, range.far) - path.jitter - 1e-3F);
    const bool usable = !range.empty() && is_finite(range.far - range.near);
    path.steps = usable ? static_cast<int>(clamp<float>(steps, 0, kMaxSteps)) : 0;
    return path;
  }

  [[nodiscard]] RAYGRID_HD Segment segment(const RayPath& path, int step) const {
    return {t_after(path, static_cast<float>(step) + path.jitter),
            lesser(t_after(path, static_cast<float>(step + 1) + path.jitter), path.t_last)};
  }

  [[nodiscard]] RAYGRID_HD static Vec3 point(const RayPath& path, Segment segment) {
    return path.direction * segment.middle() + path.origin;
  }

  [[nodiscard]] RAYGRID_HD bool is_sample(const RayPath& path, int step) const {
    if (step >= path.steps) return false;
    const Cell cell = grid_.cell_at(point(path, segment(path, step)));
    return ((brick(cell) >> cell.bit()) & 1) != 0;
  }

  // Returns `step` if it is a sample, and otherwise the next step that could be one.
  [[nodiscard]] RAYGRID_HD int probe(const RayPath& path, int step) const {
    const Cell cell = grid_.cell_at(point(path, segment(path, step)));
    const uint64_t word = brick(cell);
    if (((word >> cell.bit()) & 1) != 0) return step;
    if (cell.level > 0 && !grid_.nested) return step + 1;
    const int side = word == 0 ? 4 : 1;
    const float reach = power_of_two(cell.level);
    const Vector3<int> index{cell.x, cell.y, cell.z};
    float t_leave = path.t_last;
    RAYGRID_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const float speed = path.direction[axis];
      const int low = index[axis] & -side;
      const int wall = speed > 0 ? lesser(low + side, grid_.cells[axis]) : low;
      const float plane = (quotient(static_cast<float>(wall), grid_.half_cells[axis]) - 1) * reach;
      // Stops short of the wall by more than a position's rounding error.
      const float margin = 2e-6F * (std::fabs(path.origin[axis]) + reach);
      const float gap = plane - path.origin[axis] - (speed > 0 ? margin : -margin);
      if (speed != 0) t_leave = lesser(quotient(gap, speed), t_leave);
    }
    // A growing step's midpoint lies a little after its half-way step number.
    const float next = steps_until(path, t_leave) - path.jitter - 0.6F;
    return greater(step + 1, static_cast<int>(std::ceil(clamp<float>(next, 0, kMaxSteps))));
  }

  // The first sample in [step, end), or else `end`.
  [[nodiscard]] RAYGRID_HD int next_sample(const RayPath& path, int step, int end) const {
    while (step < end) {
      const int next = probe(path, step);
      if (next == step) return step;
      step = next;
    }
    return end;
  }

 private:
  RAYGRID_HD static float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fdividef(a, b);
#else
    return a / b;
#endif
  }

  [[nodiscard]] RAYGRID_HD uint64_t brick(Cell cell) const {
    return bricks_[grid_.brick_index(cell)];
  }

  [[nodiscard]] RAYGRID_HD float t_after(const RayPath& path, float steps) const {
    if (steps <= path.linear_steps) return steps * step_ + path.t_first;
    return path.t_knee * std::exp2((steps - path.linear_steps) * log2_growth_);
  }

  [[nodiscard]] RAYGRID_HD float steps_until(const RayPath& path, float t) const {
    if (!(t > path.t_knee)) return (t - path.t_first) * inverse_step_;
    return path.linear_steps + quotient(std::log2(quotient(t, path.t_knee)), log2_growth_);
  }

  OccupancyGeometry grid_;
  const uint64_t* bricks_;
  float step_;
  float inverse_step_;
  float knee_;
  float log2_growth_;
};

// Each lane searches one share of the ray. Narrows [first, path.steps) to steps that hold all its
// samples, and returns `first`, which is a sample unless the range is empty.
template <class Lanes>
RAYGRID_HD int narrow_to_samples(Lanes lanes, const Marcher& marcher, RayPath& path) {
  const int share = divide_up(path.steps, Lanes::kSize);
  const int end = lesser((lanes.rank() + 1) * share, path.steps);
  const int found = marcher.next_sample(path, lanes.rank() * share, end);
  path.steps = group_max(lanes, found < end ? end : 0);
  return -group_max(lanes, -(found < end ? found : path.steps));
}

}  // namespace raygrid

// The ray marching of Müller et al., "Instant Neural Graphics Primitives with a Multiresolution
// Hash Encoding" (2022), with torch-ngp's exact sequence of steps.
#include <numbers>

#include "common/for_each.h"
#include "common/morton.h"
#include "common/scan.h"
#include "common/vec.h"
#include "raygrid/torch_ngp.h"

namespace raygrid::torch_ngp {
namespace {

// Each t is the previous one plus a step, rounded to float32, so one thread must march a whole ray.
class Stepper {
 public:
  Stepper(const Grid& grid, const Rays& rays)
      : grid_(grid),
        rays_(rays),
        shortest_(2 * std::numbers::sqrt3_v<float> / static_cast<float>(grid.max_steps)),
        longest_(std::ldexp(std::numbers::sqrt3_v<float>, grid.cascades) /
                 static_cast<float>(grid.side)) {
    require(grid.side >= 1 && grid.side <= 1024 && count_bits(grid.side) == 1,
            "H must be a power of two up to 1024, as Morton codes need, not ", grid.side);
    require(grid.cascades >= 1 && grid.cascades <= 24, "C must be 1 to 24, not ", grid.cascades);
    require(grid.max_steps >= 1 && grid.bound > 0, "max_steps and bound must be positive");
    require(grid.bytes * 8 >= cells() * grid.cascades, "the bitfield has ", grid.bytes,
            " bytes, too few for C = ", grid.cascades, " and H = ", grid.side);
  }

  // Writes up to `limit` samples from slot `first`, or only counts them if `slots` is null.
  RAYGRID_HD int march(int64_t ray, float noise, int limit, const Slots* slots,
                       int64_t first) const {
    const Vec3 origin = load_vector(rays_.origins + 3 * ray);
    const Vec3 direction = load_vector(rays_.directions + 3 * ray);
    if (!all_finite(origin) || !all_finite(direction) || max_norm(direction) == 0) return 0;
    const Vec3 slowness = Vec3{1, 1, 1} / direction;
    const float far = rays_.fars[ray];
    float t = rays_.starts[ray];
    t += step_at(t) * noise;
    float counted_to = t;
    int count = 0;
    while (count < limit && can_advance(t, far)) {
      const Vec3 free = direction * t + origin;
      const Vec3 point{bounded(free.x), bounded(free.y), bounded(free.z)};
      const float step = step_at(t);
      const float gap = distance_to_sample(point, slowness, step);
      const float wall = t + gap;
      t += step;
      if (gap >= 0) {
        while (t < wall && can_advance(t, far)) t += step_at(t);
        continue;
      }
      if (slots != nullptr) {
        store_vector(slots->positions + 3 * (first + count), point);
        store_vector(slots->directions + 3 * (first + count), direction);
        slots->deltas[2 * (first + count)] = step;
        slots->deltas[2 * (first + count) + 1] = t - counted_to;
      }
      counted_to = t;
      ++count;
    }
    return count;
  }

 private:
  [[nodiscard]] RAYGRID_HD int64_t cells() const {
    return int64_t{grid_.side} * grid_.side * grid_.side;
  }
  [[nodiscard]] RAYGRID_HD float bounded(float x) const {
    return clamp(x, -grid_.bound, grid_.bound);
  }
  [[nodiscard]] RAYGRID_HD float step_at(float t) const {
    return clamp(t * grid_.dt_gamma, shortest_, longest_);
  }
  // At a large t, adding a step may leave t unchanged.
  [[nodiscard]] RAYGRID_HD bool can_advance(float t, float far) const {
    return t < far && t + step_at(t) > t;
  }

  // Negative if the point's cell is occupied; otherwise the t that it takes to leave the cell.
  [[nodiscard]] RAYGRID_HD float distance_to_sample(Vec3 point, Vec3 slowness, float step) const {
    const auto side = static_cast<float>(grid_.side);
    const float size = greater(max_norm(point), step * side / 2);
    const int cascade = clamp((reinterpret_bits<int>(size) >> 23) - 126, 0, grid_.cascades - 1);
    const float reach = lesser(static_cast<float>(1 << cascade), grid_.bound);
    const Vec3 place = (point * (1 / reach) + 1.0F) * (side / 2);
    const auto cell = [&](int axis) { return std::floor(clamp(place[axis], 0.0F, side - 1)); };
    const auto whole = [&](int axis) { return static_cast<uint32_t>(cell(axis)); };
    const uint64_t bit = cascade * cells() + morton_code(whole(0), whole(1), whole(2));
    if (((grid_.bits[bit / 8] >> (bit % 8)) & 1) != 0) return -1;
    float gap = INFINITY;
    RAYGRID_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const float wall = (cell(axis) + (slowness[axis] > 0 ? 1.0F : 0.0F)) * (2 / side) - 1;
      gap = lesser((wall * reach - point[axis]) * slowness[axis], gap);
    }
    return greater(gap, 0.0F);
  }

  Grid grid_;
  Rays rays_;
  float shortest_;
  float longest_;
};

struct MarchAll {
  Stepper stepper;
  const float* noises;
  int max_steps;
  int64_t* offsets;  // [rays + 1]
  const int32_t* counter;
};

struct CountSamples : MarchAll {
  RAYGRID_HD void operator()(int64_t ray) const {
    if (ray == 0) offsets[0] = greater(counter[0], 0);
    offsets[ray + 1] = stepper.march(ray, noises[ray], max_steps, nullptr, 0);
  }
};

struct WriteSamples : MarchAll {
  int64_t rays;
  Slots slots;
  int32_t* spans;
  int32_t* totals;

  RAYGRID_HD static int32_t saturated(int64_t n) {
    return static_cast<int32_t>(lesser<int64_t>(n, INT32_MAX));
  }

  RAYGRID_HD void operator()(int64_t ray) const {
    const int64_t first = offsets[ray];
    const auto count = static_cast<int>(offsets[ray + 1] - first);
    store_vector(spans + 3 * ray, Vector3<int32_t>{saturated(ray), saturated(first), count});
    if (first + count <= slots.count) stepper.march(ray, noises[ray], count, &slots, first);
    if (ray != 0) return;
    totals[0] = saturated(offsets[rays]);
    totals[1] = saturated(totals[1] + rays);
  }
};

struct MarchAlive {
  Stepper stepper;
  int64_t rays;
  const float* noises;
  Slots slots;
  const int32_t* alive;
  int steps;

  RAYGRID_HD void operator()(int64_t i) const {
    if (alive[i] >= 0 && alive[i] < rays)
      stepper.march(alive[i], noises[i], steps, &slots, i * steps);
  }
};

}  // namespace

void march_all(Context& context, const Grid& grid, const Rays& rays, const float* noises,
               const Slots& slots, int32_t* spans, int32_t* counter) {
  require(slots.count < INT32_MAX, "M must be below 2^31");
  const MarchAll job{Stepper(grid, rays), noises, grid.max_steps,
                     context.scratch<int64_t>(rays.count + 1), counter};
  if (rays.count == 0) return;
  for_each(context, rays.count, CountSamples{job});
  running_totals(context, job.offsets, rays.count + 1);
  for_each(context, rays.count, WriteSamples{job, rays.count, slots, spans, counter});
}

void march_alive(Context& context, const Grid& grid, const Rays& rays, const float* noises,
                 const Slots& slots, int64_t alive_count, const int32_t* alive, int steps) {
  require(steps >= 0 && alive_count * steps <= slots.count, "xyzs needs n_alive * n_step rows");
  for_each(context, alive_count,
           MarchAlive{Stepper(grid, rays), rays.count, noises, slots, alive, steps});
}

}  // namespace raygrid::torch_ngp

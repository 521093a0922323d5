// Whether a point is inside, by the faces that lines through it cross, with a vote among the lines
// (ray stabbing; Nooruddin and Turk, 2003, "Simplification and Repair of Polygonal Models Using
// Volumetric Techniques"). A line is two opposite rays.
//
// This is the quick test. It settles a point with a few lines if they agree as those through a tidy
// mesh do, and leaves any other to the full vote in inside.cpp.
#pragma once

#include "mesh/ray.h"
#include "mesh/task.h"
#include "mesh/traversal.h"

namespace raygrid::mesh {

constexpr int64_t kUndecided = 2;

// Rays 2i and 2i + 1 make line i. Lines 2 to 4 nearly follow the axes, so that two are level in a
// building that has no floor. The later ones are spread over a cube's faces by the R2 sequence.
RAYGRID_HD Vec3 ray_direction(int ray) {
  const int line = ray / 2;
  const auto spread = [line](uint32_t step) {
    return static_cast<float>(static_cast<uint32_t>(line) * step >> 8) * 0x1p-23F - 1;
  };
  const float u = line > 4 ? spread(3242174889U) : (line > 1 ? 0.001373F : 0.1373F);
  const float v = line > 4 ? spread(2447445414U) : (line > 1 ? 0.002191F : 0.2191F);
  const Vec3 ahead =
      line % 3 == 0 ? Vec3{1, u, v} : (line % 3 == 1 ? Vec3{v, 1, u} : Vec3{u, v, 1});
  return ahead * (ray % 2 == 0 ? 1.0F : -1.0F);
}

// Visits every face on a ray once, and hands it to accumulator.add(ray, crossing, scale of t,
// header). Winding is judged in each BLAS's own frame, so a mirrored instance keeps its inside.
template <class Accumulator>
struct AllCrossings {
  Ray ray;
  float t_scale;  // From the ray's own t to the scene's.
  Accumulator accumulator;

  [[nodiscard]] RAYGRID_HD float limit() const {
    return ray.is_usable() ? lesser(accumulator.limit() * unit_scale(t_scale), FLT_MAX) : -1;
  }
  [[nodiscard]] RAYGRID_HD Quad distances(const Bvh& bvh, int node) const {
    return ray.entries(bvh, node, 0);
  }

  RAYGRID_HD void visit(const Bvh& bvh, int index) {
    Crossing crossing;
    if (ray.crosses<true>(bvh.leaf<TriangleLeaf>(index), crossing) && crossing.t > 0)
      accumulator.add(ray, crossing, t_scale, bvh.header());
  }

  RAYGRID_HD void enter(const Placement& placement, int /*instance*/, const Bvh& blas) {
    const Affine<float>& map = placement.to_blas;
    const Ray own(map.of_point(ray.origin()), map.of_vector(ray.direction()));
    AllCrossings inner{own, own.speedup(), accumulator};
    traverse(blas, inner);
    accumulator = inner.accumulator;
  }
};

struct CrossingCount {
  int crossings = 0;
  int winding = 0;
  float nearest = INFINITY;
  float second = INFINITY;

  [[nodiscard]] RAYGRID_HD static float limit() { return FLT_MAX; }

  RAYGRID_HD void add(const Ray& /*ray*/, const Crossing& crossing, float t_scale,
                      const BvhHeader& /*header*/) {
    ++crossings;
    winding += crossing.from_behind ? 1 : -1;
    second = lesser(second, greater(nearest, crossing.t * t_scale));
    nearest = lesser(nearest, crossing.t * t_scale);
  }
};

struct InsideTask : Task {
  static constexpr int kRays = 12;

  struct Search : AllCrossings<CrossingCount> {
    int rays;
    // A bit for each ray that escaped, or that left each solid that it entered.
    uint32_t balanced;
    int escapes;
    // The forward ray of some line crossed a single face. Those rise, and so miss any ground.
    bool single;
    int odd;
  };

  [[nodiscard]] RAYGRID_HD Search start(int64_t row) const {
    return {
        {Ray(vector_cast<float>(first_point(row)), ray_direction(0)), 1, {}}, 0, 0, 0, false, 0};
  }

  RAYGRID_HD bool finish(int64_t row, Search& search) const {
    const CrossingCount& count = search.accumulator;
    // The two faces of a double-sided surface balance too, so a thin first solid proves nothing.
    const float thin = 0x1p-13F + 64 * Bvh(scene_bvh.tree).header().offset_rounding;
    const bool balanced = count.winding == 0 && !(count.second - count.nearest <= thin);
    const int ray = ray_in_turn(search.rays++);
    search.balanced |= (balanced ? 1U : 0U) << ray;
    search.escapes += count.crossings == 0 ? 1 : 0;
    search.single = search.single || (ray % 2 == 0 && count.crossings == 1);
    search.odd += count.crossings % 2;
    const int64_t answer = verdict(search);
    if (answer != kUndecided || search.rays == kRays) {
      call.ids[row] = answer;
      return false;
    }
    search.ray = Ray(search.ray.origin(), ray_direction(ray_in_turn(search.rays)));
    search.accumulator = {};
    return true;
  }

 private:
  // The first two lie on different lines, so that they do not both run down an open pipe.
  RAYGRID_HD static int ray_in_turn(int turn) { return turn == 1 || turn == 2 ? 3 - turn : turn; }

  RAYGRID_HD static int64_t verdict(const Search& search) {
    if (search.odd == search.rays && search.rays >= 3 && search.single) return 1;
    if (search.odd == 0 && search.escapes > 0 && count_bits(search.balanced) >= 2) return 0;
    if (search.rays < kRays) return kUndecided;
    // In a cavity; or above open ground, where each line has a balanced ray.
    constexpr uint32_t kAll = (1U << kRays) - 1;
    const bool each_line = (search.balanced | search.balanced >> 1 | 0xaaaU) == kAll;
    return search.balanced == kAll || (each_line && search.escapes > 0) ? 0 : kUndecided;
  }
};

// Replaces each kUndecided among the call's ids.
void settle_inside(Context& context, const Task& task);

}  // namespace raygrid::mesh

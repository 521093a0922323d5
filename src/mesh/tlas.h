// The TLAS: an ordinary BVH over the diagonals of the instances' boxes, followed by their
// placements.
#pragma once

#include "mesh/bvh.h"

namespace raygrid::mesh {

using Point = Vector3<double>;

RAYGRID_HD Affine<double> from_rows(Point x, Point y, Point z, Point shift) {
  return {{{{x.x, x.y, x.z, shift.x}}, {{y.x, y.y, y.z, shift.y}}, {{z.x, z.y, z.z, shift.z}}}};
}

RAYGRID_HD Affine<double> scaled(const Affine<double>& map, double factor, Point shift) {
  return from_rows(map.row(0) * factor, map.row(1) * factor, map.row(2) * factor, shift);
}

// Not finite if there is none, and then no ray meets the instance.
RAYGRID_HD Affine<double> inverse(const Affine<double>& map) {
  const Point a = cross(map.row(1), map.row(2));
  const Point b = cross(map.row(2), map.row(0));
  const Point c = cross(map.row(0), map.row(1));
  const Affine<double> adjugate = from_rows({a.x, b.x, c.x}, {a.y, b.y, c.y}, {a.z, b.z, c.z}, {});
  const double factor = 1 / dot(map.row(0), a);
  return scaled(adjugate, factor, adjugate.of_vector(map.shift()) * -factor);
}

RAYGRID_HD Affine<float> rounded(const Affine<double>& map) {
  Affine<float> result;
  RAYGRID_UNROLL
  for (int i = 0; i < 12; ++i)
    result.rows[i / 4][i % 4] = static_cast<float>(map.rows[i / 4][i % 4]);
  return result;
}

// From the frame of the instance's BLAS.
RAYGRID_HD Affine<double> to_world(const Instances& instances, const Instance& instance) {
  const Frame& frame = blas_at(instances.blases, instance.blas).header().frame;
  const auto transform = transform_at<double>(instances.transforms, instance.transform);
  return scaled(transform, 1 / frame.scale, transform.of_point(frame.centre));
}

struct WriteDiagonals {
  Instances instances;
  double* ends;
  int32_t* corners;

  RAYGRID_HD void operator()(int64_t i) const {
    const Instance instance = instances.list[i];
    const Box& box = blas_at(instances.blases, instance.blas).header().bounds;
    const Point low = vector_cast<double>(box.low);
    const Point high = vector_cast<double>(box.high);
    const Affine<double> map = to_world(instances, instance);
    const Point centre = map.of_point((low + high) * 0.5);
    const Point reach = map.reach_of((high - low) * 0.5 + 4.0 * kRounding);
    store_vector(ends + 6 * i, centre - reach);
    store_vector(ends + 6 * i + 3, centre + reach);
    corners[2 * i] = static_cast<int32_t>(2 * i);
    corners[2 * i + 1] = static_cast<int32_t>(2 * i + 1);
  }
};

struct WritePlacements {
  Instances instances;
  const BvhHeader* tlas;
  Placement* placements;

  RAYGRID_HD void operator()(int64_t i) const {
    const Instance instance = instances.list[i];
    const Affine<double> world = to_world(instances, instance);
    const Affine<double> map =
        scaled(world, tlas->frame.scale, tlas->frame.of_point(world.shift()));
    placements[i].to_scene = rounded(map);
    placements[i].to_blas = rounded(inverse(map));
    placements[i].blas = instance.blas;
    placements[i].first_id = instance.first_id;
    // A turn may leave every box as it was.
    if (i == 0) tlas->newer_than_optix = true;
  }
};

// The two steps around the TLAS's own build or refit.
struct TlasSteps {
  WriteDiagonals before;
  WritePlacements after;

  static TlasSteps of(Context& context, const Instances& instances, void* tlas) {
    const int64_t count = instances.count;
    return {{instances, context.scratch<double>(6 * count), context.scratch<int32_t>(2 * count)},
            {instances, static_cast<const BvhHeader*>(tlas),
             reinterpret_cast<Placement*>(static_cast<char*>(tlas) + tree_bytes(count, 2))}};
  }

  [[nodiscard]] RAYGRID_HD Elements diagonals() const {
    const int64_t count = before.instances.count;
    return {{before.ends, DType::kFloat64}, 2 * count, before.corners, count, 2};
  }
};

}  // namespace raygrid::mesh

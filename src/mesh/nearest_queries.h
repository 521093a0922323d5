// Visitors that look for what is nearest. They measure squared distances in the TLAS's frame,
// and bring an instance's boxes and elements there, since its transform need not keep lengths.
#pragma once

#include "mesh/traversal.h"

namespace raygrid::mesh {

// Traverses an instance's BLAS for a search that has distances(FourBoxes) and consider(shape, id).
template <class Search>
struct BlasVisitor {
  Search& search;
  Affine<float> map;
  int64_t first_id;

  [[nodiscard]] RAYGRID_HD float limit() const { return search.limit(); }

  [[nodiscard]] RAYGRID_HD Quad distances(const Bvh& bvh, int node) const {
    const FourBoxes boxes = bvh.node(node).boxes();
    const Quad3 centre = (boxes.low + boxes.high) * Quad(0.5F);
    const Quad3 half = (boxes.high - boxes.low) * Quad(0.5F);
    Quad low[3];
    Quad high[3];
    RAYGRID_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const float shift = map.shift()[axis];
      const Quad middle = dot(in_each_lane(map.row(axis)), centre) + shift;
      const Quad reach =
          dot(in_each_lane(each_magnitude(map.row(axis))), half) + kRounding * std::fabs(shift);
      low[axis] = middle - reach;
      high[axis] = middle + reach;
    }
    const Quad found = search.distances(FourBoxes{load_vector(low), load_vector(high)});
    // An empty box has become NaN, and this makes it infinitely far again.
    return greater(found, up_to(Quad(0), half.x));
  }

  RAYGRID_HD void visit(const Bvh& bvh, int index) const {
    const auto leaf = bvh.leaf<typename Search::Leaf>(index);
    search.consider(mapped(map, leaf.shape()), first_id + leaf.id());
  }
};

// The K nearest leaves to a Probe, by distance and then by id.
template <class Probe, int K>
struct NearSearch {
  using Leaf = typename Probe::Leaf;

  Probe probe;
  const bool* searchable;
  // Ascending. A search for fewer than K fills the first places with -1.
  float squared[K];
  int64_t ids[K];

  RAYGRID_HD void want(int count, float squared_limit) {
    RAYGRID_UNROLL
    for (int i = 0; i < K; ++i) {
      squared[i] = i < K - count ? -1 : squared_limit;
      ids[i] = INT64_MAX;
    }
  }

  [[nodiscard]] RAYGRID_HD float limit() const { return squared[K - 1]; }
  [[nodiscard]] RAYGRID_HD Quad distances(const FourBoxes& boxes) const {
    return probe.squared_distances(boxes) * (1 - kRounding);
  }
  [[nodiscard]] RAYGRID_HD Quad distances(const Bvh& bvh, int node) const {
    return distances(bvh.node(node).boxes());
  }

  template <class Shape>
  RAYGRID_HD void consider(const Shape& shape, int64_t id) {
    const Vec3 offset = probe.offset_to(shape);
    const float own = dot(offset, offset);
    const auto precedes = [&](int i) {
      return own < squared[i] || (own == squared[i] && id < ids[i]);
    };
    if (!precedes(K - 1) || (searchable != nullptr && !searchable[id])) return;
    // Every index is a constant once unrolled, so the lists stay in registers.
    bool sinking = true;
    RAYGRID_UNROLL
    for (int i = K - 1; i >= 0; --i) {
      const int before = greater(i - 1, 0);
      const bool further = sinking && i > 0 && precedes(before);
      if (sinking) {
        squared[i] = further ? squared[before] : own;
        ids[i] = further ? ids[before] : id;
      }
      sinking = further;
    }
  }

  RAYGRID_HD void visit(const Bvh& bvh, int index) {
    const Leaf leaf = bvh.leaf<Leaf>(index);
    consider(leaf.shape(), leaf.id());
  }

  RAYGRID_HD void enter(const Placement& placement, int /*instance*/, const Bvh& blas) {
    BlasVisitor<NearSearch> visitor{*this, placement.to_scene, placement.first_id};
    traverse(blas, visitor);
  }
};

RAYGRID_HD Quad3 nearest_in(const FourBoxes& boxes, const Quad3& point) {
  return each_lesser(each_greater(point, boxes.low), boxes.high);
}

template <class LeafType>
struct PointProbe {
  using Leaf = LeafType;

  Vec3 point;

  [[nodiscard]] RAYGRID_HD Quad squared_distances(const FourBoxes& boxes) const {
    const Quad3 gap = nearest_in(boxes, in_each_lane(point)) - in_each_lane(point);
    return multiply_add(gap.x, gap.x, multiply_add(gap.y, gap.y, gap.z * gap.z));
  }
  [[nodiscard]] RAYGRID_HD Vec3 offset_to(const Segment<float>& edge) const {
    return edge.offset_from(point, edge.fraction_nearest(point));
  }
  [[nodiscard]] RAYGRID_HD Vec3 offset_to(const Triangle<float>& triangle) const {
    return triangle.nearest_to(point).offset;
  }
};

struct RayProbe {
  using Leaf = EdgeLeaf;

  Vec3 origin;
  Vec3 direction;  // Near 1 long, or zero.
  Vec3 dual;       // Its product with an offset is the t nearest to that.
  float t_max;

  // Finds a pair of points that are nearly the closest. Along the line between them, the gap from
  // the ray to the box is a lower bound, and a tight one.
  [[nodiscard]] RAYGRID_HD Quad squared_distances(const FourBoxes& boxes) const {
    const FourBoxes moved{boxes.low - in_each_lane(origin), boxes.high - in_each_lane(origin)};
    const Quad middle = dot((moved.low + moved.high) * Quad(0.5F), in_each_lane(dual));
    const Quad reach = dot(moved.high - moved.low, in_each_lane(each_magnitude(dual) * 0.5F));
    const Quad first = clamp<Quad>(middle - reach, 0, t_max);
    const Quad last = clamp<Quad>(middle + reach, 0, t_max);
    const Quad3 along = in_each_lane(direction);
    const Quad3 guess = nearest_in(moved, along * clamp(middle, first, last));
    const Quad t = clamp(dot(guess, in_each_lane(dual)), first, last);
    const Quad3 gap = nearest_in(moved, along * t) - along * t;
    const Quad squared = dot(gap, gap);
    const Quad closing = dot(gap, along);
    const Quad3 size = each_greater(gap, Quad3{0, 0, 0} - gap);
    const Quad rounding = (size.x + size.y + size.z) * ((last + max_norm(origin)) * kRounding);
    const Quad clear =
        greater(squared - greater(closing * (first - t), closing * (last - t)) - rounding, Quad(0));
    // An empty box has a negative width.
    return greater(clear / greater(squared, Quad(FLT_MIN)) * clear,
                   up_to(boxes.low.x, boxes.high.x) - FLT_MAX);
  }

  [[nodiscard]] RAYGRID_HD Vec3 offset_to(const Segment<float>& edge) const {
    return closest_approach(origin, direction, t_max, edge).offset;
  }
};

}  // namespace raygrid::mesh

// Ray-box intersection by slabs, and the scene contraction of Barron et al., "Mip-NeRF 360:
// Unbounded Anti-Aliased Neural Radiance Fields" (2022), here in the maximum norm.
#pragma once

#include "common/vec.h"

namespace raygrid {

template <class T>
struct Span {
  T near;
  T far;

  [[nodiscard]] RAYGRID_HD bool empty() const { return !(primal(near) < primal(far)); }
};

// The part of `span` on which the ray is in the closed box. A ray with no direction, or with a
// coordinate that is not finite, is in no box.
template <class T>
RAYGRID_HD Span<T> clip_to_box(Vector3<T> origin, Vector3<T> direction, Vector3<T> low,
                               Vector3<T> high, Span<T> span) {
  const Span<T> none{T(0), T(0)};
  if (!all_finite(origin) || !all_finite(direction) || primal(max_norm(direction)) == 0)
    return none;
  RAYGRID_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    if (!(primal(low[axis]) <= primal(high[axis]))) return none;
    if (primal(direction[axis]) == 0) {
      const auto at = primal(origin[axis]);
      if (!(at >= primal(low[axis]) && at <= primal(high[axis]))) return none;
      continue;
    }
    const bool forward = primal(direction[axis]) > 0;
    const T enter = ((forward ? low[axis] : high[axis]) - origin[axis]) / direction[axis];
    const T leave = ((forward ? high[axis] : low[axis]) - origin[axis]) / direction[axis];
    if (primal(enter) > primal(span.near)) span.near = enter;
    if (primal(leave) < primal(span.far)) span.far = leave;
  }
  return span;
}

template <class T>
RAYGRID_HD Vector3<T> contracted(Vector3<T> point) {
  const T norm = max_norm(point);
  if (primal(norm) <= 1) return point;
  const T inverse = T(1) / norm;
  return point * ((T(2) - inverse) * inverse);
}

}  // namespace raygrid

// From an element's id to its corners in the world.
#pragma once

#include "mesh/bvh.h"

namespace raygrid::mesh {

RAYGRID_HD int64_t shape_with(const Geometry& geometry, int64_t id) {
  int64_t low = 0;
  for (int64_t high = geometry.shape_count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (geometry.shapes[middle].first_id <= id ? low : high) = middle;
  }
  return low;
}

// Writes 3 Corners numbers, which are NaN for an element that does not exist. Returns its shape.
template <int Corners, class Real>
RAYGRID_HD int64_t read_corners(const Geometry& geometry, int64_t id, Real* corners) {
  const Elements& elements = geometry.elements;
  const int64_t shape = shape_with(geometry, id);
  const ShapeSpan span = geometry.shape_count > 0 ? geometry.shapes[shape] : ShapeSpan{0, 0, -1};
  const int64_t element = id - span.first_id + span.first_element;
  RAYGRID_UNROLL
  for (int i = 0; i < Corners; ++i) {
    const int64_t vertex =
        element >= 0 && element < elements.count ? elements.corners[element * Corners + i] : -1;
    // In float64, since a transform may cancel most of a vertex.
    Vector3<double> point{NAN, NAN, NAN};
    if (vertex >= 0 && vertex < elements.vertex_count) point = vector_at(elements.vertices, vertex);
    if (span.transform >= 0)
      point = transform_at<double>(geometry.transforms, span.transform).of_point(point);
    store_vector(corners + 3 * i, vector_cast<Real>(point));
  }
  return shape;
}

template <class T>
RAYGRID_HD Triangle<T> load_triangle(const T* corners) {
  return {load_vector(corners), load_vector(corners + 3), load_vector(corners + 6)};
}

}  // namespace raygrid::mesh

// What each query does for a row, on every backend. A task has:
//   Search start(row)           reads the row; the search's limit is negative if there is no work
//   bool finish(row, Search&)   writes results, or aims the search anew and returns true
#pragma once

#include "mesh/bvh.h"

namespace raygrid::mesh {

struct Task {
  SceneBvh scene_bvh;
  SearchCall call;

  [[nodiscard]] RAYGRID_HD const Frame& frame() const {
    return static_cast<const BvhHeader*>(scene_bvh.tree)->frame;
  }

  // NaN for an inactive row, which then finds nothing.
  [[nodiscard]] RAYGRID_HD Vector3<double> first_point(int64_t row) const {
    const bool active = call.active == nullptr || call.active[row];
    // With no branch here, a GPU reads this and the direction at once.
    return frame().of_point(vector_at(call.first, row)) * (active ? 1.0 : NAN);
  }

  [[nodiscard]] RAYGRID_HD Vector3<double> direction(int64_t row) const {
    return vector_at(call.second, row) * frame().scale;
  }
};

}  // namespace raygrid::mesh

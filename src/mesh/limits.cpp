// Holds a ray's limits against the t that its caller sees. That t is rounded differently from the
// search's, so two faces that coincide could each seem to lie past the other, for ever.
#include "common/for_each.h"
#include "common/scalar.h"
#include "mesh/measures.h"
#include "mesh/queries.h"

namespace raygrid {
namespace mesh {
namespace {

template <class Real>
struct EnforceLimits {
  ReflectionTask task;  // With a width of 1, it finds the first hit.
  Geometry geometry;
  Real* t;
  bool measured;

  RAYGRID_HD void operator()(int64_t row) const {
    const SearchCall& call = task.call;
    int64_t* faces = call.ids + row * call.width;
    Real found = measured ? measured_t(row, faces[0]) : t[row];
    if (faces[0] >= 0 && too_near(row, found)) found = search_again(row);
    if (faces[0] >= 0 && found >= limit_at(call.high, row)) {
      for (int leg = 0; leg < call.width; ++leg) faces[leg] = kNothing;
      found = INFINITY;
    }
    t[row] = found;
  }

 private:
  // Without a lower limit, a face that the origin touches is reported at t = 0.
  [[nodiscard]] RAYGRID_HD bool too_near(int64_t row, Real found) const {
    const Limit& low = task.call.low;
    return (low.each.data != nullptr || low.all > 0) && found <= limit_at(low, row);
  }

  [[nodiscard]] RAYGRID_HD Real measured_t(int64_t row, int64_t face) const {
    if (face < 0) return INFINITY;
    Real inputs[HitMap::kInputs];
    Real outputs[HitMap::kOutputs];
    store_vector(inputs, vector_cast<Real>(vector_at(task.call.first, row)));
    store_vector(inputs + 3, vector_cast<Real>(vector_at(task.call.second, row)));
    read_corners<3>(geometry, face, inputs + HitMap::kQuery);
    HitMap{}(0, inputs, KeepOutputs<Real>{outputs});
    return outputs[0];
  }

  // Each round starts beyond the last one's hit, so the rounds end.
  [[nodiscard]] RAYGRID_HD Real search_again(int64_t row) const {
    const ReflectionTask::Search start = task.start(row);
    ReflectionTask::Search search = start;
    Real found = INFINITY;
    while (true) {
      traverse_any_scene(task.scene_bvh, search);
      if (search.leg == 0) {
        found = measured ? measured_t(row, search.face) : search.reported_t();
        if (search.face >= 0 && too_near(row, found)) {
          const float passed = greater(search.high, FLT_MIN);
          search = start;
          search.low = passed;
          continue;
        }
      }
      if (!task.finish(row, search)) return found;
    }
  }
};

}  // namespace
}  // namespace mesh

void enforce_limits(Context& context, const SceneBvh& scene_bvh, const Geometry& geometry,
                    const SearchCall& call, Array t) {
  mesh::validate(call);
  require(call.query == Query::kFirstOnRay || call.query == Query::kReflections,
          "only a ray's first hit has a t to hold against its limits");
  with_real(t.dtype, [&]<class Real>(Real /*real*/) {
    const mesh::ReflectionTask task{{{scene_bvh, call}}};
    for_each(
        context, call.rows,
        mesh::EnforceLimits<Real>{task, geometry, static_cast<Real*>(t.data), t.data != call.t});
  });
}

}  // namespace raygrid

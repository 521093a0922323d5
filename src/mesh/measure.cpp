// Runs the measures, on gathered rows with derivatives or straight from the ids of a search.
#include "common/row_map.h"
#include "mesh/measures.h"

namespace raygrid {
namespace mesh {
namespace {

template <class Function>
void with_map(Measure measure, const Function& function) {
  switch (measure) {
    case Measure::kHit:
      return function(HitMap{});
    case Measure::kFace:
      return function(FaceMap{});
    case Measure::kEdge:
      return function(EdgeMap{});
    case Measure::kRayToEdge:
      return function(RayToEdgeMap{});
  }
  reject("no such measure");
}

template <class Real, class Map>
struct MeasureFound {
  Geometry geometry;
  MeasureCall call;

  // Each leg of a reflection starts from the one before. Other items are taken one by one, so that
  // neighbouring threads write neighbouring results.
  static constexpr bool kChained = std::is_same_v<Map, HitMap>;

  RAYGRID_HD void operator()(int64_t index) const {
    const int64_t row = kChained || call.width == 1 ? index : index / call.width;
    const int64_t first = kChained ? row * call.width : index;
    Real inputs[Map::kInputs];
    store_vector(inputs, load_vector(static_cast<const Real*>(call.first.data) + 3 * row));
    if constexpr (Map::kQuery >= 6) {
      store_vector(inputs + 3, load_vector(static_cast<const Real*>(call.second.data) + 3 * row));
    }
    if constexpr (Map::kQuery == 7) inputs[6] = static_cast<Real>(limit_at(call.high, row));
    for (int64_t item = first; item < first + (kChained ? call.width : 1); ++item) {
      const int64_t id = call.ids[item];
      Real outputs[Map::kOutputs] = {INFINITY};
      int64_t shape = kNothing;
      if (id >= 0) {
        shape = read_corners<Map::kCorners>(geometry, id, inputs + Map::kQuery);
        Map{}(0, inputs, KeepOutputs<Real>{outputs});
      }
      if (call.shapes != nullptr) call.shapes[item] = shape;
      RAYGRID_UNROLL
      for (int i = 0; i < Map::kOutputs; ++i) {
        if (call.stride[i] != 0)
          static_cast<Real*>(call.values.data)[call.start[i] + item * call.stride[i]] = outputs[i];
      }
      if constexpr (kChained) {
        store_vector(inputs, load_vector(outputs + 1));
        store_vector(inputs + 3, load_vector(outputs + 10));
      }
    }
  }
};

}  // namespace
}  // namespace mesh

MeasureShape shape_of(Measure measure) {
  MeasureShape shape{};
  mesh::with_map(measure, [&]<class Map>(Map /*map*/) {
    shape = {Map::kQuery, Map::kCorners, Map::kOutputs};
  });
  return shape;
}

void measure_rows(Context& context, Measure measure, const MapCall& call) {
  mesh::with_map(measure, [&](auto map) { run_map(context, map, call.rows, call); });
}

void measure(Context& context, const Geometry& geometry, const MeasureCall& call) {
  const MeasureShape shape = shape_of(call.measure);
  require(geometry.elements.corners_each == shape.corners, "this measure needs elements of ",
          shape.corners, " corners");
  require(shape.query == 3 || call.second.data != nullptr, "this measure needs directions");
  with_real(call.values.dtype, [&]<class Real>(Real /*real*/) {
    data_as<Real>(call.first);
    data_as<Real>(call.second);
    mesh::with_map(call.measure, [&]<class Map>(Map /*map*/) {
      using Body = mesh::MeasureFound<Real, Map>;
      for_each(context, call.rows * (Body::kChained ? 1 : call.width), Body{geometry, call});
    });
  });
}

}  // namespace raygrid

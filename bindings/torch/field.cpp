#include "raygrid/field.h"

#include "layouts.h"

namespace raygrid::binding {
namespace {

constexpr ScalarType kFloat = ScalarType::Float;

#define RAYGRID_FIELD_ARGUMENTS                                         \
  "Tensor parameters, Tensor? half_parameters, " RAYGRID_GRID_ARGUMENTS \
  ", " RAYGRID_OCCUPANCY_ARGUMENTS ", float step, float cone, float near"

FieldModel read_field(Call& call) {
  const View parameters = call.input("parameters", {kFloat}, {kAny});
  const OccupancyLayout occupancy = read_occupancy(call);
  const FieldModel model{
      read_grid(call),
      occupancy,
      {call.float32("step"), call.float32("cone")},
      call.float32("near"),
      read_bricks(call, occupancy),
      parameters.data<float>(),
      call.input("half_parameters", {ScalarType::Half}, {parameters.size(0)}).data<void>()};
  validate(model, parameters.size(0));
  return model;
}

// A struct travels as a tensor of its 4-byte members.
template <class Struct>
constexpr int64_t kWords = sizeof(Struct) / 4;

TrainingState* read_state(Call& call) {
  return call.mutated("state", {ScalarType::Int}, {kWords<TrainingState>}).data<TrainingState>();
}

void gradients(Call& call) {
  const FieldModel model = read_field(call);
  const int64_t parameter_count = call.input("parameters", {kFloat}, {kAny}).size(0);
  const View cameras = call.input("cameras", {kFloat}, {kAny, kCameraSize});
  const View pixels = call.input("pixels", {ScalarType::Byte}, {kAny, kAny});
  const View rays = call.mutated("rays", {kFloat}, {kAny, kWords<TrainingRay>});
  expect(cameras.size(0) <= 1 << 24 && rays.size(0) <= 1 << 24, "too many cameras or rays");
  const Photos photos{
      static_cast<int>(cameras.size(0)),
      static_cast<int>(pixels.size(1)),
      cameras.data<float>(),
      call.input("shapes", {ScalarType::Long}, {cameras.size(0), 3}).data<int64_t>(),
      pixels.data<uint8_t>(),
      pixels.size(0),
      call.mutated("exposures", {kFloat}, {cameras.size(0), kWords<PhotoExposure>})
          .data<PhotoExposure>()};
  const TrainingSettings settings{static_cast<uint64_t>(call.integer("seed")),
                                  call.int32("sample_budget"),
                                  call.int32("sample_capacity"),
                                  static_cast<int>(rays.size(0)),
                                  call.float32("min_transmittance"),
                                  call.float32("huber_delta"),
                                  call.float32("distortion_weight"),
                                  call.int32("distortion_steps"),
                                  call.float32("damping_distance"),
                                  call.float32("clearing_weight"),
                                  call.float32("clearing_distance"),
                                  call.int32("clearing_steps")};
  field_gradients(call, model, photos, settings, read_state(call),
                  call.mutated("control", {kFloat}, {kWords<AdamControl>}).data<AdamControl>(),
                  rays.data<TrainingRay>(),
                  call.mutated("gradients", {kFloat}, {parameter_count}).data<float>());
}
const Operator<gradients> kGradients(
    "field_gradients(" RAYGRID_FIELD_ARGUMENTS
    ", Tensor bricks, Tensor cameras, Tensor shapes, Tensor pixels, Tensor(a!) state, "
    "Tensor(b!) control, Tensor(c!) rays, Tensor(d!) gradients, int seed, int sample_budget, "
    "int sample_capacity, float min_transmittance, float huber_delta, float distortion_weight, "
    "int distortion_steps, float damping_distance, Tensor(e!) exposures, float clearing_weight, "
    "float clearing_distance, int clearing_steps) -> ()");

const float* read_learning_rate(Call& call) {
  return call.input("learning_rate", {kFloat}, {1}).data<float>();
}

void decay(Call& call) {
  const View parameters = call.mutated("parameters", {kFloat}, {kAny});
  const int64_t count = parameters.size(0);
  field_decay(call, read_learning_rate(call),
              {call.float32("weight_rate"), call.float32("table_rate")}, count,
              parameters.data<float>(),
              call.mutated("half_parameters", {ScalarType::Half}, {count}).data<void>());
}
const Operator<decay> kDecay(
    "field_decay(Tensor(a!) parameters, Tensor(b!)? half_parameters, Tensor learning_rate, "
    "float weight_rate, float table_rate) -> ()");

void refit(Call& call) {
  const View exposures = call.mutated("exposures", {kFloat}, {kAny, kWords<PhotoExposure>});
  field_refit_exposures(call, read_learning_rate(call), call.float32("scale"), exposures.size(0),
                        exposures.data<PhotoExposure>());
}
const Operator<refit> kRefit(
    "field_refit_exposures(Tensor(a!) exposures, Tensor learning_rate, float scale) -> ()");

void refresh(Call& call) {
  FieldModel model = read_field(call);
  model.bricks = call.mutated("bricks", {ScalarType::Long}, {kAny}).data<uint64_t>();
  const RefreshSettings settings{static_cast<uint64_t>(call.integer("seed")), call.float32("decay"),
                                 call.float32("threshold"), call.int32("warmup_steps"),
                                 call.int32("empty_period")};
  field_refresh_occupancy(call, model, settings, read_state(call),
                          read_density(call, model.occupancy).data<float>());
}
const Operator<refresh> kRefresh("field_refresh_occupancy(" RAYGRID_FIELD_ARGUMENTS
                                 ", Tensor(a!) bricks, Tensor(b!) density, Tensor state, int seed, "
                                 "float decay, float threshold, "
                                 "int warmup_steps, int empty_period) -> ()");

void render(Call& call) {
  RenderView view{};
  call.read_floats("camera", view.camera, kCameraSize);
  call.read_floats("background", view.background, 3);
  view.width = call.int32("width");
  view.first_row = call.int32("first_row");
  view.rows = call.int32("rows");
  view.min_transmittance = call.float32("min_transmittance");
  view.depth_scale = call.float32("depth_scale");
  view.far = call.input("far", {kFloat}, {view.rows, view.width}).data<float>();
  field_render(call, read_field(call), view,
               {call.result(kFloat, {view.rows, view.width, 3}).data<float>(),
                call.result(kFloat, {view.rows, view.width}).data<float>(),
                call.result(kFloat, {view.rows, view.width}).data<float>()});
}
const Operator<render> kRender("field_render(" RAYGRID_FIELD_ARGUMENTS
                               ", Tensor bricks, float[] camera, int width, int first_row, int "
                               "rows, float[] background, float min_transmittance, float "
                               "depth_scale, Tensor? far) -> (Tensor, Tensor, Tensor)");

}  // namespace
}  // namespace raygrid::binding

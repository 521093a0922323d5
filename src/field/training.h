// The fused training step's math for one ray and one sample. A step draws rays, traces each until
// it is opaque, runs the networks backward over the samples, and scatters into the table.
#pragma once

#include "field/losses.h"
#include "field/model.h"
#include "field/sampler.h"
#include "field/step_state.h"

namespace raygrid {

struct TracedRay {
  float transmittance = 1;
  RaySums sums{};
  int samples = 0;
  int last_step = 0;
  float depth = 0;  // By its photo's depth map, or zero.
};

struct Training {
  Field field;
  RaySampler sampler;
  StepPlan plan;
  Losses losses;
  TrainingRay* rays;
  RayFeedback* feedback = nullptr;
  int sample_capacity;
  float min_transmittance;
  float camera_distance;
  float damping_distance;

  Training(const FieldModel& model, const Photos& photos, const TrainingSettings& settings,
           TrainingState* state, TrainingRay* step_rays);

  [[nodiscard]] RAYGRID_HD LossContext loss_context() const {
    return {static_cast<float>(plan.state->step), field.step, camera_distance,
            field.contracted_space()};
  }

  [[nodiscard]] RAYGRID_HD TrainingRay draw(int id) const {
    return sampler.draw(plan.state->step, id);
  }

  template <class Lanes>
  [[nodiscard]] RAYGRID_HD LiveRay start(Lanes lanes, const TrainingRay& ray, int id) const {
    return field.start(lanes, load_vector(ray.origin), load_vector(ray.direction), ray.jitter, id);
  }

  [[nodiscard]] RAYGRID_HD TracedRay open(int id) const { return {.depth = rays[id].depth}; }

  // Adds each lane's sample to the ray. `index` is the ray's place among the live ones, and a lane
  // that is not `present` is padding.
  template <class Lanes>
  [[nodiscard]] RAYGRID_HD SampleRecord absorb(Lanes lanes, TracedRay& traced, int index,
                                               bool present, int steps_in, const SamplePlace& place,
                                               const RawSample& raw) const {
    SampleRecord sample;
    sample.optical_depth = present ? density_of(raw.density) * place.length : 0;
    const auto passage =
        pass_through(lanes, sample.optical_depth, traced.transmittance, min_transmittance);
    const bool counts = present && !passage.hidden;
    sample.ray = counts ? index : -1;
    sample.weight = passage.weight;
    sample.transmittance_after = passage.after;
    sample.position = static_cast<float>(steps_in) * field.step;
    sample.distance = place.distance;
    sample.colour = colour_of(raw.colour);
    const Vec3 own = sample.colour * sample.weight;
    const Vec3 colour =
        traced.sums.colour +
        Vec3{running_sum(lanes, own.x), running_sum(lanes, own.y), running_sum(lanes, own.z)};
    const float own_cost = sample.weight * losses.cost_of(loss_context(), sample, traced.depth);
    const float cost = traced.sums.cost + running_sum(lanes, own_cost);
    sample.so_far = {
        colour, add_moments(lanes, traced.sums.moments, sample.weight, sample.position, field.step),
        cost};
    // The totals are the last real sample's own sums, so that what lies behind it is exactly zero.
    const int taken = lanes.count(counts);
    const int last = taken - 1;
    traced.samples += taken;
    traced.last_step = lanes.from(last, steps_in);
    traced.transmittance = lanes.from(last, passage.after);
    traced.sums = {
        {lanes.from(last, colour.x), lanes.from(last, colour.y), lanes.from(last, colour.z)},
        moments_from(lanes, last, sample.so_far.moments),
        lanes.from(last, cost)};
    return sample;
  }

  [[nodiscard]] RAYGRID_HD bool is_opaque(const TracedRay& traced) const {
    return traced.transmittance < min_transmittance;
  }

  // Scores a traced ray into `sums`.
  [[nodiscard]] RAYGRID_HD RayRecord close(const LiveRay& live, const TracedRay& traced, bool fits,
                                           StepSums& sums) const {
    TrainingRay& ray = rays[live.id];
    const ShownPixel pixel(sampler.photos, ray, traced.sums.colour, traced.sums.moments.weight);
    RayGradient gradient{};
    const float loss = losses.of_ray(loss_context(), {ray, traced.sums, pixel}, gradient);
    const bool kept = fits && ray.kept != 0 && is_finite(loss);
    ray.kept = kept ? 1 : 0;
    ray.samples = traced.samples;
    if (traced.samples > 0) {
      ray.far = field.marcher.segment(live.path, live.step + traced.last_step).end;
    }
    sums.dropped_rays += kept ? 0 : 1;
    sums.loss += kept ? loss : 0;
    sums.squared_error += kept ? dot(pixel.error, pixel.error) / 3 : 0;
    if (feedback != nullptr) {
      RayFeedback found{};
      store_vector(found.shown, pixel.shown);
      store_vector(found.error, pixel.error);
      feedback[live.id] = found;
    }
    const float scale = kept ? plan.state->loss_scale : 0;
    return {load_vector(ray.direction), gradient, scale, traced.sums, traced.depth};
  }

  // Adds a closed ray to its photo's exposure sums, through add(sum, term).
  template <class Add>
  RAYGRID_HD void add_to_exposure(int id, const RayRecord& record, Add add) const {
    const Photos& photos = sampler.photos;
    if (photos.exposures == nullptr || record.scale == 0) return;
    const TrainingRay& ray = rays[id];
    const ShownPixel pixel(photos, ray, record.total.colour, record.total.moments.weight);
    PhotoExposure& exposure = photos.exposures[ray.photo];
    RAYGRID_UNROLL
    for (int channel = 0; channel < 3; ++channel) {
      if (is_clipped(ray.target[channel])) continue;
      // Where the loss is linear, its slope is cut down. The curvature takes the same cut, or the
      // step would be too short.
      const float error = pixel.error[channel];
      const float shown = pixel.shown[channel];
      const float cut = losses.huber_delta / greater(std::abs(error), losses.huber_delta);
      add(exposure.slope + channel, (2.0F / 3) * cut * error * shown);
      add(exposure.curvature + channel, (2.0F / 3) * cut * shown * shown);
    }
  }

  // The scaled loss's gradient by the networks' raw outputs.
  [[nodiscard]] RAYGRID_HD RawSample raw_gradient(const SampleRecord& sample,
                                                  const RayRecord& ray) const {
    if (sample.ray < 0 || ray.scale == 0) return {};
    const RayGradient& by_ray = ray.gradient;
    SampleGradient gradient{
        dot(by_ray.colour, sample.colour) + by_ray.opacity +
            losses.cost_of(loss_context(), sample, ray.depth),
        dot(by_ray.colour, ray.total.colour - sample.so_far.colour) +
            by_ray.opacity * (ray.total.moments.weight - sample.so_far.moments.weight) +
            (ray.total.cost - sample.so_far.cost),
        0};
    losses.of_sample(loss_context(), sample, ray, gradient);
    const float reached = lesser(sample.distance / damping_distance, 1.0F);
    const float damped = ray.scale * reached * reached;
    const Vec3 sigmoid_slope = sample.colour * (sample.colour * -1.0F + 1.0F);
    const float through_weights =
        optical_depth_gradient(sample.transmittance_after, gradient.weight, gradient.later);
    return {by_ray.colour * sigmoid_slope * (sample.weight * damped),
            (through_weights * damped + gradient.optical_depth * ray.scale) * sample.optical_depth};
  }
};

// What the networks' backward pass hands to the grid's: float16 on CUDA, float32 on the CPU.
template <class Feature>
struct FeatureGradients {
  int capacity;
  float* positions;  // [capacity, 3]
  Feature* values;   // [levels, capacity, kFieldFeatures]

  FeatureGradients(Context& context, const FieldModel& model, int slots)
      : capacity(slots),
        positions(context.scratch<float>(int64_t{3} * slots)),
        values(context.scratch<Feature>(int64_t{model.config.levels} * kFieldFeatures * slots)) {}

  [[nodiscard]] RAYGRID_HD Feature* at(int slot, int feature) const {
    return values + (int64_t{feature / kFieldFeatures} * capacity + slot) * kFieldFeatures +
           feature % kFieldFeatures;
  }

  void scatter(Context& context, const FieldModel& model, const int* used, float* gradients) const {
    const GridQuery query{.count = capacity,
                          .positions = {positions, DType::kFloat32},
                          .tangents = {},
                          .level_major = true,
                          .live_count = used};
    grid_scatter(context, model.grid, query, {values, kDTypeOf<Feature>},
                 {gradients + model.config.weight_count(), DType::kFloat32});
  }
};

// Each returns the step's sums, on its device. With no `gradients`, the rays are only traced.
const StepSums* fused_step_cpu(Context& context, const FieldModel& model, const Training& training,
                               float* gradients);
const StepSums* fused_step_cuda(Context& context, const FieldModel& model, const Training& training,
                                float* gradients);

}  // namespace raygrid

// The training step's math for one ray and one sample. A step draws rays; traces each until it is
// opaque, recording its samples; runs the networks backward over those; and scatters into the
// table.
#pragma once

#include "common/random.h"
#include "field/model.h"
#include "march/camera.h"
#include "march/composite.h"

namespace raygrid {

// Counts and sums for the step in progress.
struct Tally {
  int live_rays;
  int next_ray;
  int slots;  // Wanted, whether or not they fit.
  int dropped_rays;
  int overflowed;
  float loss;
  float squared_error;
};

// What a ray has gathered, up to and including some sample.
struct RaySums {
  Vec3 colour;
  Moments<float> moments;
};

// What the backward pass needs of a sample. Padding has ray -1.
struct alignas(16) SampleRecord {
  int ray;
  float optical_depth;
  float weight;
  float light_after;
  float position;  // For the distortion loss: steps since the first sample, times the base step.
  float distance;  // From the camera.
  Vec3 colour;
  RaySums so_far;
};

// What the backward pass needs of a ray. A dropped ray has a scale of zero.
struct alignas(16) RayRecord {
  Vec3 direction;
  Vec3 colour_pull;
  float opacity_pull;
  float scale;
  RaySums total;
};

struct RayLoss {
  float loss;
  float squared_error;
  Vec3 pull;  // The loss's derivative by the pixel.
  Vec3 gain;
};

struct TracedRay {
  float light = 1;
  RaySums sums{};
  int samples = 0;
};

struct Training {
  Field field;
  Photos photos;
  TrainingSettings settings;
  TrainingState* state;
  TrainingRay* rays;

  [[nodiscard]] RAYGRID_HD int ray_count() const {
    return clamp(state->ray_count, 1, settings.max_rays);
  }

  [[nodiscard]] RAYGRID_HD float distortion_weight() const {
    const float risen =
        static_cast<float>(state->step + 1) / static_cast<float>(settings.distortion_steps);
    return settings.distortion_weight * lesser(risen, 1.0F);
  }

  // A random pixel over a random background, which the field can only match by being opaque where
  // the photo is and clear where it is not.
  [[nodiscard]] RAYGRID_HD TrainingRay draw(int id) const {
    Random random(settings.seed, state->step, id);
    const int64_t photo = random.below(photos.count);
    const int64_t* shape = photos.shapes + 3 * photo;
    const uint32_t x = random.below(static_cast<uint32_t>(shape[1]));
    const uint32_t y = random.below(static_cast<uint32_t>(shape[2]));
    const int64_t pixel = clamp<int64_t>(shape[0] + y * shape[1] + x, 0, photos.pixel_count - 1);
    const uint8_t* bytes = photos.pixels + pixel * photos.channels;
    const Vec3 colour = OccupancyGeometry::as_floats({bytes[0], bytes[1], bytes[2]}) * (1.0F / 255);
    const float alpha = photos.channels == 4 ? static_cast<float>(bytes[3]) / 255 : 1.0F;
    const float* camera = photos.cameras + photo * kCameraSize;
    const Vec3 background = random.uniform3();

    TrainingRay ray;
    store_vector(ray.origin, camera_origin(camera));
    store_vector(ray.direction, camera_direction(camera, static_cast<float>(x) + 0.5F,
                                                 static_cast<float>(y) + 0.5F));
    store_vector(ray.background, background);
    store_vector(ray.target, colour * alpha + background * (1 - alpha));
    ray.jitter = random.uniform();
    ray.kept = 1;
    ray.photo = static_cast<float>(photo);
    ray.samples = 0;
    if (photos.channels == 4 && is_masked(bytes)) {
      // With no direction it takes no samples, and the ray count grows to make up for it.
      store_vector(ray.direction, Vec3{0, 0, 0});
      ray.kept = 0;
    }
    return ray;
  }

  [[nodiscard]] RAYGRID_HD static bool is_masked(const uint8_t* bytes) {
    uint32_t word = 0;
    for (int channel = 0; channel < 4; ++channel) word |= uint32_t{bytes[channel]} << (8 * channel);
    return word == kMaskedPixel;
  }

  template <class Lanes>
  [[nodiscard]] RAYGRID_HD LiveRay start(Lanes lanes, const TrainingRay& ray, int id) const {
    return field.start(lanes, load_vector(ray.origin), load_vector(ray.direction), ray.jitter, id);
  }

  // A channel that the camera may have clipped says only that the scene is at least that bright.
  [[nodiscard]] RAYGRID_HD static bool is_clipped(float target) { return target > 0.99F; }

  [[nodiscard]] RAYGRID_HD float gain_of(const TrainingRay& ray, int channel) const {
    if (photos.exposures == nullptr) return 1;
    const float gain = photos.exposures[static_cast<int>(ray.photo)].gain[channel];
    return is_clipped(ray.target[channel]) ? greater(gain, 1.0F) : gain;
  }

  [[nodiscard]] RAYGRID_HD static Vec3 error_of(const TrainingRay& ray, const RaySums& sums,
                                                Vec3 gain) {
    const Vec3 pixel = sums.colour * gain + load_vector(ray.background) * (1 - sums.moments.weight);
    const auto miss = [](float shown, float target) {
      return is_clipped(target) && shown > 1 ? 0 : shown - target;
    };
    return {miss(pixel.x, ray.target[0]), miss(pixel.y, ray.target[1]),
            miss(pixel.z, ray.target[2])};
  }

  // The mean over channels of the squared error, which turns linear beyond huber_delta.
  [[nodiscard]] RAYGRID_HD RayLoss loss_of(const TrainingRay& ray, const RaySums& sums) const {
    const Vec3 gain{gain_of(ray, 0), gain_of(ray, 1), gain_of(ray, 2)};
    const Vec3 error = error_of(ray, sums, gain);
    const float delta = settings.huber_delta;
    const Vec3 limited{clamp(error.x, -delta, delta), clamp(error.y, -delta, delta),
                       clamp(error.z, -delta, delta)};
    return {
        dot(limited, error * 2.0F - limited) / 3 + distortion_weight() * sums.moments.distortion,
        dot(error, error) / 3, limited * (2.0F / 3), gain};
  }

  // Adds each lane's sample to the ray. `index` is the ray's place among the live ones, and a lane
  // that is not `present` is padding.
  template <class Lanes>
  [[nodiscard]] RAYGRID_HD SampleRecord absorb(Lanes lanes, TracedRay& traced, int index,
                                               bool present, int steps_in, const SamplePlace& place,
                                               const RawSample& raw) const {
    SampleRecord sample;
    sample.optical_depth = present ? density_of(raw.density) * place.length : 0;
    const auto passage =
        pass_through(lanes, sample.optical_depth, traced.light, settings.min_transmittance);
    const bool counts = present && !passage.hidden;
    sample.ray = counts ? index : -1;
    sample.weight = passage.weight;
    sample.light_after = passage.after;
    sample.position = static_cast<float>(steps_in) * field.step;
    sample.distance = place.distance;
    sample.colour = colour_of(raw.colour);
    const Vec3 light = sample.colour * sample.weight;
    const Vec3 colour =
        traced.sums.colour +
        Vec3{running_sum(lanes, light.x), running_sum(lanes, light.y), running_sum(lanes, light.z)};
    sample.so_far = {colour, add_moments(lanes, traced.sums.moments, sample.weight, sample.position,
                                         field.step)};
    // The totals are the last real sample's own sums, so that what lies behind it is exactly zero.
    const int taken = lanes.count(counts);
    const int last = taken - 1;
    traced.samples += taken;
    traced.light = lanes.from(last, passage.after);
    traced.sums = {
        {lanes.from(last, colour.x), lanes.from(last, colour.y), lanes.from(last, colour.z)},
        moments_from(lanes, last, sample.so_far.moments)};
    return sample;
  }

  [[nodiscard]] RAYGRID_HD bool is_opaque(const TracedRay& traced) const {
    return traced.light < settings.min_transmittance;
  }

  // Scores a traced ray into `tally`.
  [[nodiscard]] RAYGRID_HD RayRecord close(int id, const TracedRay& traced, bool fits,
                                           Tally& tally) const {
    TrainingRay& ray = rays[id];
    const RayLoss result = loss_of(ray, traced.sums);
    const bool kept = fits && ray.kept != 0 && is_finite(result.loss);
    ray.kept = kept ? 1 : 0;
    ray.samples = static_cast<float>(traced.samples);
    tally.dropped_rays += kept ? 0 : 1;
    tally.loss += kept ? result.loss : 0;
    tally.squared_error += kept ? result.squared_error : 0;
    return {load_vector(ray.direction), result.pull * result.gain,
            -dot(result.pull, load_vector(ray.background)), kept ? state->loss_scale : 0,
            traced.sums};
  }

  // Adds a closed ray to its photo's exposure sums, through add(sum, term).
  template <class Add>
  RAYGRID_HD void weigh_exposure(int id, const RayRecord& record, Add add) const {
    if (photos.exposures == nullptr || record.scale == 0) return;
    const TrainingRay& ray = rays[id];
    PhotoExposure& exposure = photos.exposures[static_cast<int>(ray.photo)];
    const Vec3 gain = load_vector(exposure.gain);
    const Vec3 shown = record.total.colour * gain;
    float error[3];
    float slope[3];
    float curvature[3];
    store_vector(error, error_of(ray, record.total, gain));
    store_vector(slope, record.colour_pull * record.total.colour);
    store_vector(curvature, shown * shown * (2.0F / 3));
    for (int channel = 0; channel < 3; ++channel) {
      if (is_clipped(ray.target[channel])) continue;
      add(exposure.slope + channel, slope[channel]);
      // Where the loss is linear its slope is cut down, and the step would be too short without
      // the same cut here.
      const float cut =
          settings.huber_delta / greater(std::abs(error[channel]), settings.huber_delta);
      add(exposure.curvature + channel, curvature[channel] * cut);
    }
  }

  // The clearing term's derivative by a sample's optical depth.
  [[nodiscard]] RAYGRID_HD float clearing_slope(const SampleRecord& sample) const {
    const int steps_left = settings.clearing_steps - state->step;
    if (steps_left <= 0 || sample.distance >= settings.clearing_distance) return 0;
    const float left = static_cast<float>(steps_left) / static_cast<float>(settings.clearing_steps);
    const float nearness = 1 - sample.distance / settings.clearing_distance;
    return settings.clearing_weight * left * nearness * nearness / (1 + sample.optical_depth);
  }

  // The scaled loss's gradient by the networks' raw outputs.
  [[nodiscard]] RAYGRID_HD RawSample raw_gradient(const SampleRecord& sample,
                                                  const RayRecord& ray) const {
    if (sample.ray < 0 || ray.scale == 0) return {};
    const Moments<float> so_far = sample.so_far.moments;
    const Moments<float> total = ray.total.moments;
    const float pull = dot(ray.colour_pull, sample.colour) + ray.opacity_pull +
                       distortion_weight() * distortion_pull(so_far, total, sample.weight,
                                                             sample.position, field.step);
    const float later = dot(ray.colour_pull, ray.total.colour - sample.so_far.colour) +
                        ray.opacity_pull * (total.weight - so_far.weight) +
                        distortion_weight() * later_distortion_pull(so_far, total);
    const float reached = lesser(sample.distance / settings.damping_distance, 1.0F);
    const float scale = ray.scale * reached * reached;
    const Vec3 colour_slope = sample.colour * (sample.colour * -1.0F + 1.0F);
    const float photo_term = optical_depth_gradient(sample.light_after, pull, later) * scale;
    return {ray.colour_pull * colour_slope * (sample.weight * scale),
            (photo_term + clearing_slope(sample) * ray.scale) * sample.optical_depth};
  }

  // Publishes the step's figures, tells Adam how to scale its gradient, and plans the next step.
  RAYGRID_HD void finish(const Tally& tally, AdamControl& control) const {
    constexpr float kMaxLossScale = 1024;
    constexpr int kScaleGrowthPeriod = 256;
    const int drawn = ray_count();
    const auto kept = static_cast<float>(greater(drawn - tally.dropped_rays, 1));
    TrainingState next = *state;
    next.step += 1;
    next.rays = drawn;
    next.dropped_rays = tally.dropped_rays;
    next.samples = tally.slots;
    next.loss = tally.loss / kept;
    next.squared_error = tally.squared_error / kept;
    control.gradient_scale = tally.overflowed != 0 ? 0 : 1 / (kept * next.loss_scale);
    if (tally.overflowed != 0) {
      next.skipped_steps += 1;
      next.loss_scale = greater(next.loss_scale / 2, 0x1p-20F);
    } else if (next.step % kScaleGrowthPeriod == 0) {
      next.loss_scale = lesser(next.loss_scale * 2, kMaxLossScale);
    }
    control.step = static_cast<float>(next.step - next.skipped_steps);
    const float room = static_cast<float>(settings.sample_budget) / static_cast<float>(tally.slots);
    // Shrinks at once and grows by half the gap, so that noise rarely overflows the buffers.
    const float wanted = static_cast<float>(drawn) * lesser(room, lesser((1 + room) / 2, 2.0F));
    next.ray_count =
        static_cast<int>(clamp(std::ceil(wanted), 1.0F, static_cast<float>(settings.max_rays)));
    *state = next;
  }
};

// What the networks' backward pass hands to the grid's: float16 on CUDA, float32 on the CPU.
template <class Feature>
struct FeatureGradients {
  int capacity;
  float* positions;  // [capacity, 3]
  Feature* values;   // [kFieldLevels, capacity, kFieldFeatures]

  FeatureGradients(Context& context, int slots)
      : capacity(slots),
        positions(context.scratch<float>(int64_t{3} * slots)),
        values(context.scratch<Feature>(int64_t{kEncoded} * slots)) {}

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
                 {gradients + kFieldWeights, DType::kFloat32});
  }
};

void field_gradients_cuda(Context& context, const FieldModel& model, const Training& training,
                          AdamControl* control, float* gradients);

}  // namespace raygrid

// The built-in loss terms. To add one, write its struct here and list it in `Losses`, then give
// nerf.Settings its settings and raygrid.reference.losses its line.
#pragma once

#include "field/response.h"
#include "march/composite.h"

namespace raygrid {

// What a ray has gathered, up to and including some sample.
struct RaySums {
  Vec3 colour;
  Moments<float> moments;
  float cost;  // Of weight * the terms' cost_of.
};

// What the backward pass needs of a sample. Padding has ray -1.
struct alignas(16) SampleRecord {
  int ray;
  float optical_depth;
  float weight;
  float transmittance_after;
  float position;  // For the distortion loss: steps since the first sample, times the base step.
  float distance;  // From the camera.
  Vec3 colour;
  RaySums so_far;
};

// The loss's derivatives by a ray's composited values.
struct RayGradient {
  Vec3 colour;
  float opacity;
};

// Its derivatives by one sample, beyond those that follow from RayGradient.
struct SampleGradient {
  float weight;
  float later;          // The sum of weight * that derivative over the samples behind it.
  float optical_depth;  // Not damped near the camera.
};

struct LossContext {
  float step;  // The steps taken before this one.
  float base_step;
  float camera_distance;
  bool contracted;
};

// What the backward pass needs of a ray. A dropped ray has a scale of zero.
struct alignas(16) RayRecord {
  Vec3 direction;
  RayGradient gradient;
  float scale;
  RaySums total;
  float depth;  // By its photo's depth map, or zero.
};

struct LossRay {
  const TrainingRay& ray;
  const RaySums& total;
  const ShownPixel& pixel;
};

// A term hides whichever of these it needs.
struct LossTerm {
  // Returns the term's value for a ray, and adds to the gradient.
  RAYGRID_HD static float of_ray(const LossContext& /*context*/, const LossRay& /*ray*/,
                                 RayGradient& /*gradient*/) {
    return 0;
  }

  // A cost that the ray pays in proportion to the sample's weight. The step adds these up, and
  // takes their gradient by the weights.
  RAYGRID_HD static float cost_of(const LossContext& /*context*/, const SampleRecord& /*sample*/,
                                  float /*depth*/) {
    return 0;
  }

  RAYGRID_HD static void of_sample(const LossContext& /*context*/, const SampleRecord& /*sample*/,
                                   const RayRecord& /*ray*/, SampleGradient& /*gradient*/) {}
};

// The mean over channels of the squared error, which turns linear beyond huber_delta.
struct PhotoLoss : LossTerm {
  float huber_delta;

  void each_setting(const auto& visit) { visit("huber_delta", huber_delta); }

  RAYGRID_HD float of_ray(const LossContext& /*context*/, const LossRay& traced,
                          RayGradient& gradient) const {
    const Vec3 error = traced.pixel.error;
    const Vec3 limited{limit(error.x), limit(error.y), limit(error.z)};
    const Vec3 by_pixel = limited * (2.0F / 3);
    gradient.colour = gradient.colour + by_pixel * traced.pixel.gain;
    gradient.opacity -= dot(by_pixel, load_vector(traced.ray.background));
    return dot(limited, error * 2.0F - limited) / 3;
  }

  [[nodiscard]] RAYGRID_HD float limit(float error) const {
    return clamp(error, -huber_delta, huber_delta);
  }
};

// Draws a ray's weights together (Barron et al., 2022). It rises from zero over `steps`: at full
// strength from the start, it would put a wall before each camera.
struct DistortionLoss : LossTerm {
  float weight;
  float steps;

  void each_setting(const auto& visit) {
    visit("distortion_weight", weight);
    visit("distortion_steps", steps);
  }

  [[nodiscard]] RAYGRID_HD float strength(const LossContext& context) const {
    return weight * lesser((context.step + 1) / steps, 1.0F);
  }

  RAYGRID_HD float of_ray(const LossContext& context, const LossRay& traced,
                          RayGradient& /*gradient*/) const {
    return strength(context) * traced.total.moments.distortion;
  }

  RAYGRID_HD void of_sample(const LossContext& context, const SampleRecord& sample,
                            const RayRecord& ray, SampleGradient& gradient) const {
    const Moments<float> so_far = sample.so_far.moments;
    gradient.weight +=
        strength(context) * distortion_gradient(so_far, ray.total.moments, sample.weight,
                                                sample.position, context.base_step);
    gradient.later += strength(context) * later_distortion_gradient(so_far, ray.total.moments);
  }
};

// A bare wall fits a photo at any depth, and would settle close by. So in a contracted scene, a
// sample of optical depth d at first costs log(1 + d) * (1 - t / camera_distance)^2, where it is
// nearer than that distance. The term falls to zero over `steps`, and is not in the reported loss.
struct ClearingLoss : LossTerm {
  float weight;
  float steps;

  void each_setting(const auto& visit) {
    visit("clearing_weight", weight);
    visit("clearing_steps", steps);
  }

  RAYGRID_HD void of_sample(const LossContext& context, const SampleRecord& sample,
                            const RayRecord& /*ray*/, SampleGradient& gradient) const {
    if (!context.contracted || context.step >= steps) return;
    const float nearness = greater(1 - sample.distance / context.camera_distance, 0.0F);
    gradient.optical_depth +=
        weight * (1 - context.step / steps) * nearness * nearness / (1 + sample.optical_depth);
  }
};

// Rewards weight near the depth that a sensor or a sparse point gives, after Deng et al. (2022).
// The reward is bounded, so a wrong depth cannot outweigh the photos.
struct DepthLoss : LossTerm {
  float weight;
  float tolerance;  // The relative error that halves the reward.

  void each_setting(const auto& visit) {
    visit("depth_weight", weight);
    visit("depth_tolerance", tolerance);
  }

  RAYGRID_HD float of_ray(const LossContext& /*context*/, const LossRay& traced,
                          RayGradient& /*gradient*/) const {
    return traced.ray.depth > 0 ? weight : 0;
  }

  [[nodiscard]] RAYGRID_HD float cost_of(const LossContext& /*context*/, const SampleRecord& sample,
                                         float depth) const {
    if (depth == 0) return 0;
    // Its tails are long, so that a surface which is far off still feels the way.
    const float error = 2 * (sample.distance - depth) / (sample.distance + depth);
    const float reward = 1 / std::sqrt(1 + 3 * error * error / (tolerance * tolerance));
    return -weight * reward;
  }
};

template <class... Terms>
struct LossSum : Terms... {  // NOLINT(misc-multiple-inheritance): each term is a mixin.
  void each_setting(const auto& visit) { (Terms::each_setting(visit), ...); }

  RAYGRID_HD float of_ray(const LossContext& context, const LossRay& traced,
                          RayGradient& gradient) const {
    return (traced.total.cost + ... + Terms::of_ray(context, traced, gradient));
  }

  [[nodiscard]] RAYGRID_HD float cost_of(const LossContext& context, const SampleRecord& sample,
                                         float depth) const {
    return (... + Terms::cost_of(context, sample, depth));
  }

  RAYGRID_HD void of_sample(const LossContext& context, const SampleRecord& sample,
                            const RayRecord& ray, SampleGradient& gradient) const {
    (Terms::of_sample(context, sample, ray, gradient), ...);
  }
};

using Losses = LossSum<PhotoLoss, DistortionLoss, ClearingLoss, DepthLoss>;

}  // namespace raygrid

// A radiance field: its training step, the upkeep of its occupancy grid, and its renderer.
// Everything here is in scene space, where the innermost occupancy level fits in [-1, 1]^3.
#pragma once

#include "raygrid/encoding.h"
#include "raygrid/march.h"
#include "raygrid/optim.h"

namespace raygrid {

constexpr int kFieldLevels = 8;
constexpr int kFieldFeatures = 4;
// Density: 64 x 32 and 16 x 64. Colour, from those 16 and 16 harmonics: 64 x 32, 64 x 64, 3 x 64.
constexpr int kFieldWeights = 9408;

struct FieldModel {
  GridLayout grid;
  OccupancyLayout occupancy;  // With more than one level, space is contracted.
  Stepping stepping;
  float near;
  uint64_t* bricks;
  const float* parameters;      // The weights, then the grid's table.
  const void* half_parameters;  // Their float16 copy, on CUDA only.
};

void validate(const FieldModel& model, int64_t parameter_count);

// A pixel of four channels with these bytes, red lowest, is masked: its ray is left out.
constexpr uint32_t kMaskedPixel = 0x01FF00FF;

// A photo shows the field's colours times its `gain`. Steps add to the two sums, from which it is
// refitted: Gauss-Newton would change log(gain) by -slope / curvature.
struct PhotoExposure {
  float gain[3];
  float slope[3];
  float curvature[3];
};

struct Photos {
  int count = 0;
  int channels = 0;                 // 3, or 4 with straight alpha
  const float* cameras = nullptr;   // [count, kCameraSize]
  const int64_t* shapes = nullptr;  // [count, 3]: first pixel, width, height
  const uint8_t* pixels = nullptr;
  int64_t pixel_count = 0;
  PhotoExposure* exposures = nullptr;  // [count], or null for gains of 1
};

struct TrainingSettings {
  uint64_t seed = 0;
  int sample_budget = 0;    // The ray count adapts so that a step has about this many samples.
  int sample_capacity = 0;  // A ray whose samples do not fit is left out of the loss.
  int max_rays = 0;
  float min_transmittance = 0;
  float huber_delta = 0;
  float distortion_weight = 0;
  // The weight rises from zero over this many steps. At full strength from the start, it would
  // put a wall before each camera.
  int distortion_steps = 0;
  // Samples nearer to their camera than this get a gradient scaled by (t / damping_distance)^2.
  // Few rays cross the space by a camera, and it otherwise fills with floaters.
  float damping_distance = 0;
  // At first, a sample of optical depth d also costs this much times log(1 + d) and times
  // (1 - t / clearing_distance)^2, where that is positive. A bare wall fits a photo at any depth,
  // and would settle close by. The weight falls to zero over `clearing_steps`, and the reported
  // loss leaves the term out.
  float clearing_weight = 0;
  float clearing_distance = 0;
  int clearing_steps = 0;
};

// Lies on the device. Start with ray_count and loss_scale set and the rest zero.
struct TrainingState {
  int32_t step;
  int32_t ray_count;      // For the next step.
  int32_t skipped_steps;  // Those whose gradients overflowed.
  float loss_scale;
  // Of the last step.
  int32_t rays;
  int32_t dropped_rays;
  int32_t samples;
  float loss;
  float squared_error;
};

struct TrainingRay {
  float origin[3];
  float direction[3];
  float background[3];
  float target[3];  // The photo's pixel over that background.
  float jitter;
  float kept;  // 1, or 0 if it was left out of the loss.
  float photo;
  float samples;
};

// Draws state->ray_count rays into `rays` [max_rays], adds the loss's gradient to `gradients`, and
// advances `state` and `control`. The gradient is right once multiplied by control->gradient_scale.
void field_gradients(Context& context, const FieldModel& model, const Photos& photos,
                     const TrainingSettings& settings, TrainingState* state, AdamControl* control,
                     TrainingRay* rays, float* gradients);

struct DecayRates {
  float weights = 0;
  float table = 0;
};

// Multiplies each of a field's `count` parameters by exp(-learning_rate * its rate), and rewrites
// their float16 copy, if there is one. Here and below, `learning_rate` lies on the device.
void field_decay(Context& context, const float* learning_rate, DecayRates rates, int64_t count,
                 float* parameters, void* half_parameters);

// Moves each log gain by learning_rate * scale of a damped Gauss-Newton step, centres them on zero,
// and empties the sums. Equal input gives equal bits.
void field_refit_exposures(Context& context, const float* learning_rate, float scale, int64_t count,
                           PhotoExposure* exposures);

struct RefreshSettings {
  uint64_t seed = 0;
  float decay = 0;
  float threshold = 0;   // Or the mean density, if that is lower.
  int warmup_steps = 0;  // After these, an empty brick is looked at once in `empty_period` calls.
  int empty_period = 1;
};

// Samples the field into `density` [cells], as a decaying maximum, and rewrites model.bricks.
// Negative cells stay empty.
void field_refresh_occupancy(Context& context, const FieldModel& model,
                             const RefreshSettings& settings, const TrainingState* state,
                             float* density);

struct RenderView {
  float camera[kCameraSize];
  int width;
  int first_row;
  int rows;
  float background[3];
  // A ray stops, and counts as opaque, once less light than this is left.
  float min_transmittance;
  float depth_scale;
  // Null, or [rows, width]: the distance, times depth_scale, at which each ray ends.
  const float* far;
};

struct RenderTarget {
  float* colour;   // [rows, width, 3]
  float* opacity;  // [rows, width]
  float* depth;    // [rows, width]: the weighted sum of distances along the ray
};

// Takes 64 bytes of scratch a pixel on CUDA.
void field_render(Context& context, const FieldModel& model, const RenderView& view,
                  const RenderTarget& target);

}  // namespace raygrid

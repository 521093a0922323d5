// Refits each photo's exposure and white balance from the sums that the training steps keep.

#include "common/for_each.h"
#include "raygrid/field.h"

namespace raygrid {
namespace {

// Each channel of each photo is an item, photos varying fastest.
struct ExposureFit {
  const float* learning_rate;
  float scale;
  int64_t count;
  PhotoExposure* exposures;
  float* logs;   // [3, count]
  float* means;  // [3]
};

struct StepLogGain : ExposureFit {
  RAYGRID_HD void operator()(int64_t item) const {
    // Gains and the field's colours could trade places slowly, across photos that overlap little.
    // These draw each log gain to zero, in proportion and by a fixed amount, so that equal photos
    // stay equal.
    constexpr float kShrinkage = 0.02F;
    constexpr float kDeadZone = 0.004F;
    constexpr float kLongestStep = 0.5F;
    const PhotoExposure& exposure = exposures[item % count];
    const int64_t channel = item / count;
    const float rate = *learning_rate * scale;
    // A photo that has had few rays, or only dark ones, moves little.
    const float step = exposure.slope[channel] / (exposure.curvature[channel] + 1);
    const float before = std::log(exposure.gain[channel]);
    const float after =
        before - rate * (clamp(step, -kLongestStep, kLongestStep) + kShrinkage * before);
    logs[item] = after - clamp(after, -rate * kDeadZone, rate * kDeadZone);
  }
};

// The field takes the photos' mean exposure. The order of the sum is fixed, so that ranks agree.
struct AverageLogGains : ExposureFit {
  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t channel) const {
    constexpr float kUsualLogGain = 0.3F;  // A black photo counts as only this far off.
    float sum = 0;
    for (int64_t photo = lanes.rank(); photo < count; photo += Lanes::kSize) {
      sum += clamp(logs[channel * count + photo], -kUsualLogGain, kUsualLogGain);
    }
    sum = group_sum(lanes, sum);
    if (lanes.rank() == 0) means[channel] = sum / static_cast<float>(count);
  }
};

struct StoreGain : ExposureFit {
  RAYGRID_HD void operator()(int64_t item) const {
    constexpr float kLargestLogGain = 2;
    PhotoExposure& exposure = exposures[item % count];
    const int64_t channel = item / count;
    exposure.gain[channel] =
        std::exp(clamp(logs[item] - means[channel], -kLargestLogGain, kLargestLogGain));
    exposure.slope[channel] = 0;
    exposure.curvature[channel] = 0;
  }
};

}  // namespace

void field_refit_exposures(Context& context, const float* learning_rate, float scale, int64_t count,
                           PhotoExposure* exposures) {
  if (count == 0) return;
  auto* logs = context.scratch<float>(3 * count + 3);
  const ExposureFit fit{learning_rate, scale, count, exposures, logs, logs + 3 * count};
  for_each(context, 3 * count, StepLogGain{fit});
  for_each_group<32>(context, 3, AverageLogGains{fit});
  for_each(context, 3 * count, StoreGain{fit});
}

}  // namespace raygrid

// How a photo shows the field's colours: through its exposure, white balance and vignetting, and
// clipped.
#pragma once

#include "common/vec.h"
#include "raygrid/field.h"

namespace raygrid {

// A channel that the camera may have clipped says only that the scene is at least that bright.
RAYGRID_HD bool is_clipped(float target) { return target > 0.99F; }

// A rendered ray beside its photo's pixel.
struct ShownPixel {
  Vec3 gain;
  Vec3 shown;  // The field's colour times the gain, without the background.
  Vec3 error;

  RAYGRID_HD ShownPixel(const Photos& photos, const TrainingRay& ray, Vec3 colour, float opacity)
      : gain{gain_of(photos, ray, 0), gain_of(photos, ray, 1), gain_of(photos, ray, 2)},
        shown(colour * gain),
        error(shown + load_vector(ray.background) * (1 - opacity)) {
    error = {miss(error.x, ray.target[0]), miss(error.y, ray.target[1]),
             miss(error.z, ray.target[2])};
  }

 private:
  RAYGRID_HD static float gain_of(const Photos& photos, const TrainingRay& ray, int channel) {
    const float exposure =
        photos.exposures == nullptr ? 1 : photos.exposures[ray.photo].gain[channel];
    const float gain = exposure * ray.vignetting;
    return is_clipped(ray.target[channel]) ? greater(gain, 1.0F) : gain;
  }

  RAYGRID_HD static float miss(float pixel, float target) {
    return is_clipped(target) && pixel > 1 ? 0 : pixel - target;
  }
};

}  // namespace raygrid

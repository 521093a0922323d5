// Draws a training step's rays from the photos.
#pragma once

#include "common/random.h"
#include "march/camera.h"
#include "raygrid/field.h"

namespace raygrid {

struct RaySampler {
  Photos photos;
  uint64_t seed;

  // A random pixel over a random background. The field can match it only by being opaque where the
  // photo is, and clear where it is not.
  [[nodiscard]] RAYGRID_HD TrainingRay draw(int step, int id) const {
    Random random(seed, step, id);
    const uint32_t photo = random.below(photos.count);
    const PhotoRows& rows = photos.rows[photo];
    const uint32_t x = random.below(static_cast<uint32_t>(rows.width));
    const uint32_t held = random.below(static_cast<uint32_t>(rows.count));
    const auto y = static_cast<int32_t>(rows.first_row + held * rows.row_stride);
    const int64_t pixel =
        clamp<int64_t>(rows.first_pixel + held * rows.width + x, 0, photos.pixel_count - 1);
    const uint8_t* bytes = photos.pixels + pixel * photos.channels;
    const Vec3 colour{share(bytes[0]), share(bytes[1]), share(bytes[2])};
    const float alpha = photos.channels == 4 ? static_cast<float>(bytes[3]) / 255 : 1.0F;
    const float* camera = photos.cameras + int64_t{photo} * kCameraSize;
    const Vec3 background = random.uniform3();

    TrainingRay ray{};
    store_vector(ray.origin, camera_origin(camera));
    store_vector(ray.direction, camera_direction(camera, static_cast<float>(x) + 0.5F,
                                                 static_cast<float>(y) + 0.5F));
    store_vector(ray.background, background);
    store_vector(ray.target, colour * alpha + background * (1 - alpha));
    ray.jitter = random.uniform();
    ray.photo = static_cast<int32_t>(photo);
    ray.pixel[0] = static_cast<int32_t>(x);
    ray.pixel[1] = y;
    ray.kept = 1;
    if (photos.channels == 4 && is_masked(bytes)) {
      // With no direction it takes no samples, and the ray count grows to make up for it.
      store_vector(ray.direction, Vec3{0, 0, 0});
      ray.kept = 0;
    }
    return ray;
  }

 private:
  RAYGRID_HD static float share(uint8_t byte) { return static_cast<float>(byte) * (1.0F / 255); }

  RAYGRID_HD static bool is_masked(const uint8_t* bytes) {
    uint32_t word = 0;
    for (int channel = 0; channel < 4; ++channel) word |= uint32_t{bytes[channel]} << (8 * channel);
    return word == kMaskedPixel;
  }
};

void validate(const Photos& photos);

}  // namespace raygrid

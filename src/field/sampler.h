// Draws a training step's rays from the photos.
#pragma once

#include "common/random.h"
#include "march/camera.h"
#include "raygrid/field.h"

namespace raygrid {

// A pixel's squared distance from the principal point, in focal lengths.
RAYGRID_HD float squared_radius(const float* camera, const int32_t* pixel) {
  const float x = (static_cast<float>(pixel[0]) + 0.5F - camera[14]) / camera[12];
  const float y = (static_cast<float>(pixel[1]) + 0.5F - camera[15]) / camera[13];
  return x * x + y * y;
}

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
    ray.vignetting = vignetting(ray, camera);
    look_up_depth(ray);
    if (photos.channels == 4 && is_masked(bytes)) {
      // With no direction it takes no samples, and the ray count grows to make up for it.
      store_vector(ray.direction, Vec3{0, 0, 0});
      ray.kept = 0;
    }
    return ray;
  }

 private:
  [[nodiscard]] RAYGRID_HD float vignetting(const TrainingRay& ray, const float* camera) const {
    if (photos.vignetting == nullptr) return 1;
    const Vec3 terms = load_vector(photos.vignetting + int64_t{3} * ray.photo);
    const float r2 = squared_radius(camera, ray.pixel);
    return std::exp(terms.x + r2 * (terms.y + r2 * terms.z));
  }

  RAYGRID_HD void look_up_depth(TrainingRay& ray) const {
    if (photos.depth_maps == nullptr) return;
    const DepthMap& map = photos.depth_maps[ray.photo];
    if (map.width <= 0 || photos.depth_count <= 0) return;
    const auto cell = [](int32_t pixel, float scale, int32_t cells) {
      return int64_t{
          lesser(static_cast<int>((static_cast<float>(pixel) + 0.5F) * scale), cells - 1)};
    };
    const int64_t index = map.first_cell + cell(ray.pixel[0], map.columns_per_pixel, map.width) +
                          cell(ray.pixel[1], map.rows_per_pixel, map.height) * map.width;
    ray.depth = photos.depths[clamp<int64_t>(index, 0, photos.depth_count - 1)];
  }

  RAYGRID_HD static float share(uint8_t byte) { return static_cast<float>(byte) * (1.0F / 255); }

  RAYGRID_HD static bool is_masked(const uint8_t* bytes) {
    uint32_t word = 0;
    for (int channel = 0; channel < 4; ++channel) word |= uint32_t{bytes[channel]} << (8 * channel);
    return word == kMaskedPixel;
  }
};

void validate(const Photos& photos);

}  // namespace raygrid

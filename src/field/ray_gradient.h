// The loss's gradient by a sample's position, which adds up to that by its ray (Lin et al., 2021).
#pragma once

#include "field/training.h"

namespace raygrid {

// From the gradient by the features in `slot`, over the loss scale. `id` is the sample's ray.
template <class Feature>
RAYGRID_HD Vec3 position_gradient(const Training& training, int levels, const Feature* table,
                                  const FeatureGradients<Feature>& features, int slot,
                                  const SampleRecord& sample, const RayRecord& ray, int id) {
  const Field& field = training.field;
  const Vec3 point = load_vector(training.rays[id].origin) +
                     load_vector(training.rays[id].direction) * sample.distance;
  const Vec3 encoded = load_vector(features.positions + int64_t{3} * slot);
  Vec3 by_encoded{};
  for (int l = 0; l < levels; ++l) {
    const auto incoming = load_packet<kFieldFeatures>(features.at(slot, l * kFieldFeatures));
    const auto cell = field.cell(l, encoded);
    const auto rows = cell.template rows<1, true>(field.levels[l]);
    RAYGRID_UNROLL
    for (int corner = 0; corner < 8; ++corner) {
      const auto row = load_packet<kFieldFeatures>(table + int64_t{rows[corner]} * kFieldFeatures);
      float along = 0;
      RAYGRID_UNROLL
      for (int f = 0; f < kFieldFeatures; ++f) {
        along += static_cast<float>(row[f]) * static_cast<float>(incoming[f]);
      }
      const Vec3 slope{cell.weight_slope(0, corner), cell.weight_slope(1, corner),
                       cell.weight_slope(2, corner)};
      by_encoded = by_encoded + slope * along;
    }
  }
  const Vec3 gradient = by_encoded * (field.encoded_scale / ray.scale);
  const float norm = max_norm(point);
  if (norm <= 1) return gradient;
  // Contraction multiplies the point by (2 - 1 / norm) / norm, and divides the density by norm.
  const float inverse = 1 / norm;
  const float by_norm = dot(gradient, point) * 2 * inverse * inverse * (inverse - 1) -
                        training.raw_gradient(sample, ray).density / ray.scale * inverse;
  const auto through_norm = [&](float x) {
    return std::fabs(x) == norm ? by_norm * x * inverse : 0;
  };
  return gradient * ((2 - inverse) * inverse) +
         Vec3{through_norm(point.x), through_norm(point.y), through_norm(point.z)};
}

}  // namespace raygrid

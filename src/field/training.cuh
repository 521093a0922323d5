// The buffers that a CUDA training step's kernels hand to each other.
#pragma once

#include "field/network.cuh"
#include "field/training.h"

namespace raygrid {

struct StepCounters {
  StepSums sums;  // Its samples count slots, padding included.
  int live_rays;
  int next_ray;
};

struct StepBuffers {
  StepCounters* counters;
  LiveRay* live_rays;
  RayRecord* ray_records;  // In the order of live_rays.
  SampleRecord* samples;   // Each run of 16 belongs to one ray.
  uint4* features;         // [capacity, encoded features] halves
  FeatureGradients<Half> gradients;
};

// One of two lanes' half of a sample's features.
template <class Net>
using HalfOfFeatures = Packet<uint4, Net::kEncoded / 16>;

// Adds the networks' weight gradients, and fills buffers.gradients.
void networks_backward(Context& context, const FieldConfig& config, const Training& training,
                       PackedWeights weights, const StepBuffers& buffers, float* weight_gradients);

}  // namespace raygrid

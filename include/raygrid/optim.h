// The optimiser of Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).
#pragma once

#include "raygrid/context.h"

namespace raygrid {

struct AdamSettings {
  float beta1 = 0.9F;
  float beta2 = 0.99F;
  float epsilon = 1e-15F;
  // An element whose gradient is exactly zero keeps its value and its moments. Most of a hash table
  // is untouched by any one batch.
  bool skip_zeros = true;
};

// What changes from step to step. It lies on the device, so that a CUDA graph can replay a step.
struct AdamControl {
  float learning_rate;
  float step;            // Counts from 1.
  float gradient_scale;  // Zero skips the step, but the gradients are still cleared.
};

struct AdamArrays {
  int64_t count = 0;
  float* parameters = nullptr;
  float* gradients = nullptr;
  float* first_moments = nullptr;
  float* second_moments = nullptr;
  void* half_parameters = nullptr;  // Optional: a float16 copy to keep up to date.
};

// Updates the parameters and clears the gradients in one pass.
void adam_step(Context& context, const AdamSettings& settings, const AdamControl* control,
               const AdamArrays& arrays);

}  // namespace raygrid

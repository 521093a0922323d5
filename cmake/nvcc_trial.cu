// Nvcc.cmake compiles this to try a toolkit. A host compiler or glibc that is too new for it fails
// in these headers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cub/version.cuh>
#include <functional>
#include <numbers>
#include <sstream>

namespace {

__global__ void trial_kernel(float* value) {
  *value = std::sin(*value * std::numbers::pi_v<float>);
}

}  // namespace

int main() { trial_kernel<<<1, 1>>>(nullptr); }

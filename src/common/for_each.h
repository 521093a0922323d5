// Runs one functor on either device. A file that includes this must not have "cpu" in its name, so
// that nvcc compiles it when the build has CUDA.
#pragma once

#include "common/check.h"
#include "common/cpu.h"
#include "common/lanes.h"

#ifdef __CUDACC__
#include "common/cuda.cuh"
#endif

namespace raygrid {

#ifdef __CUDACC__
template <class Body>
__global__ void for_each_kernel(int64_t count, const __grid_constant__ Body body) {
  if (thread_index() < count) body(thread_index());
}

template <int Size, class Body>
__global__ void for_each_group_kernel(int64_t count, const __grid_constant__ Body body) {
  if (thread_index() / Size < count) body(WarpLanes<Size>{}, thread_index() / Size);
}
#endif

// body(i) for each i below `count`.
template <class Body>
void for_each(Context& context, int64_t count, const Body& body) {
  RAYGRID_RETURN_ON_CUDA(
      context, launch(context, for_each_kernel<Body>, {divide_up(count, 256), 256}, count, body));
  parallel_ranges(context, count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

constexpr int kGroupBlockThreads = 128;

// body(lanes, i) for each i below `count`, with Size lanes on CUDA and one on the CPU.
template <int Size, class Body>
void for_each_group(Context& context, int64_t count, const Body& body) {
  RAYGRID_RETURN_ON_CUDA(
      context,
      launch(context, for_each_group_kernel<Size, Body>,
             {divide_up(count * Size, kGroupBlockThreads), kGroupBlockThreads}, count, body));
  parallel_ranges(context, count, 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(SingleLane{}, i);
  });
}

template <class T>
void clear(Context& context, T* data, int64_t count) {
  RAYGRID_RETURN_ON_CUDA(context, fill_zero(context, data, count));
  if (count > 0) memset(static_cast<void*>(data), 0, count * sizeof(T));
}

}  // namespace raygrid

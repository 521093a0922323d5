// How the threads of one for_each hand results to each other, on either device.
#pragma once

#include <atomic>

#include "common/portable.h"

namespace raygrid {

// Makes this thread's writes visible before its later ones. On the CPU the atomics do that.
RAYGRID_HD void publish_writes() {
#ifdef __CUDA_ARCH__
  // Cheaper than __threadfence, which also puts all threads' fences in one order.
  asm volatile("fence.acq_rel.gpu;" : : : "memory");
#endif
}

// These two return the old value. A thread that sees the new one also sees this thread's earlier
// writes, through load_published.
RAYGRID_HD int exchange_in_order(int* target, int value) {
#ifdef __CUDA_ARCH__
  publish_writes();
  const int old = atomicExch(target, value);
  if (old != 0) publish_writes();
  return old;
#else
  return std::atomic_ref<int>(*target).exchange(value, std::memory_order_acq_rel);
#endif
}

RAYGRID_HD int increment_in_order(int* target) {
#ifdef __CUDA_ARCH__
  publish_writes();
  const int old = atomicAdd(target, 1);
  publish_writes();
  return old;
#else
  return std::atomic_ref<int>(*target).fetch_add(1, std::memory_order_acq_rel);
#endif
}

// Reads past a multiprocessor's own cache, which may hold an older value.
template <class T>
RAYGRID_HD T load_published(const T* source) {
#ifdef __CUDA_ARCH__
  using Word = std::conditional_t<alignof(T) % 16 == 0, int4, int>;
  struct {
    Word words[sizeof(T) / sizeof(Word)];
  } copy;
  RAYGRID_UNROLL
  for (size_t i = 0; i < sizeof(T) / sizeof(Word); ++i) {
    copy.words[i] = __ldcg(reinterpret_cast<const Word*>(source) + i);
  }
  return reinterpret_bits<T>(copy);
#else
  return *source;
#endif
}

// NOLINTBEGIN(google-runtime-int): CUDA's atomics take this type.
RAYGRID_HD void atomic_raise(uint64_t* target, uint64_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<unsigned long long*>(target), static_cast<unsigned long long>(value));
#else
  const std::atomic_ref<uint64_t> shared(*target);
  uint64_t seen = shared.load(std::memory_order_relaxed);
  while (seen < value && !shared.compare_exchange_weak(seen, value)) {
  }
#endif
}

RAYGRID_HD void atomic_sum(uint64_t* target, uint64_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(target), static_cast<unsigned long long>(value));
#else
  std::atomic_ref<uint64_t>(*target).fetch_add(value, std::memory_order_relaxed);
#endif
}
// NOLINTEND(google-runtime-int)

}  // namespace raygrid

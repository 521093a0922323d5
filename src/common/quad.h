// Four floats: one SIMD register on the CPU, and four plain ones on CUDA.
#pragma once

#include "common/vec.h"

namespace raygrid {

#ifdef __CUDA_ARCH__
#define RAYGRID_EACH_LANE(expression)                                \
  Quad result;                                                       \
  RAYGRID_UNROLL                                                     \
  for (int i = 0; i < 4; ++i) {                                      \
    const auto of = [i](const Quad& quad) { return quad.lanes[i]; }; \
    result.lanes[i] = (expression);                                  \
  }                                                                  \
  return result
#else
#define RAYGRID_EACH_LANE(expression)                          \
  const auto of = [](const Quad& quad) { return quad.lanes; }; \
  Quad result;                                                 \
  result.lanes = (expression);                                 \
  return result
#endif

struct alignas(16) Quad {
#ifdef __CUDA_ARCH__
  float lanes[4];
#else
  float lanes __attribute__((vector_size(16)));
#endif

  Quad() = default;
  RAYGRID_HD Quad(float all) : lanes{all, all, all, all} {}
  RAYGRID_HD Quad(float a, float b, float c, float d) : lanes{a, b, c, d} {}

  RAYGRID_HD float operator[](int i) const { return lanes[i]; }

  RAYGRID_HD friend Quad operator+(Quad a, Quad b) { RAYGRID_EACH_LANE(of(a) + of(b)); }
  RAYGRID_HD friend Quad operator-(Quad a, Quad b) { RAYGRID_EACH_LANE(of(a) - of(b)); }
  RAYGRID_HD friend Quad operator*(Quad a, Quad b) { RAYGRID_EACH_LANE(of(a) * of(b)); }
  RAYGRID_HD friend Quad operator/(Quad a, Quad b) { RAYGRID_EACH_LANE(of(a) / of(b)); }

  // Both give `b` if `a` is NaN.
#ifdef __CUDA_ARCH__
  RAYGRID_HD friend Quad lesser(Quad a, Quad b) { RAYGRID_EACH_LANE(fminf(of(a), of(b))); }
  RAYGRID_HD friend Quad greater(Quad a, Quad b) { RAYGRID_EACH_LANE(fmaxf(of(a), of(b))); }
#else
  RAYGRID_HD friend Quad lesser(Quad a, Quad b) {
    RAYGRID_EACH_LANE(of(a) < of(b) ? of(a) : of(b));
  }
  RAYGRID_HD friend Quad greater(Quad a, Quad b) {
    RAYGRID_EACH_LANE(of(a) > of(b) ? of(a) : of(b));
  }
#endif

  // `a` where it is at most `limit`, and infinity elsewhere.
  RAYGRID_HD friend Quad up_to(Quad a, Quad limit) {
    const Quad beyond(INFINITY);
    RAYGRID_EACH_LANE(of(a) <= of(limit) ? of(a) : of(beyond));
  }

  RAYGRID_HD friend Quad multiply_add(Quad a, Quad b, Quad c) {
    const auto lane = [&](int i) { return std::fma(a[i], b[i], c[i]); };
    return {lane(0), lane(1), lane(2), lane(3)};
  }
};

#undef RAYGRID_EACH_LANE

// Bit i says whether lane i is at most `limit`.
RAYGRID_HD uint32_t lanes_up_to(Quad a, float limit) {
#if defined(__SSE__) && !defined(__CUDACC__)
  return __builtin_ia32_movmskps(reinterpret_bits<decltype(a.lanes)>(a.lanes <= limit));
#else
  return (a[0] <= limit ? 1U : 0U) | (a[1] <= limit ? 2U : 0U) | (a[2] <= limit ? 4U : 0U) |
         (a[3] <= limit ? 8U : 0U);
#endif
}

using Quad3 = Vector3<Quad>;

RAYGRID_HD Quad3 in_each_lane(Vec3 v) { return {v.x, v.y, v.z}; }

}  // namespace raygrid

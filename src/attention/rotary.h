// RoPE: Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding" (2021).
#pragma once

#include "common/scalar.h"
#include "raygrid/attention.h"

namespace raygrid::attention {

// The angles of N channels in a head's first half, and of their partners in its second.
template <class Real, int N>
class Turn {
 public:
  Turn() = default;
  RAYGRID_HD Turn(const Rotary& rotary, int64_t token, int dim, int channel, bool transposed) {
    const int64_t first = token * dim + channel;
    const auto* cosines = static_cast<const Real*>(rotary.cosines.data) + first;
    const auto* sines = static_cast<const Real*>(rotary.sines.data) + first;
    low_cosine_ = load_packet<N>(cosines);
    high_cosine_ = load_packet<N>(cosines + dim / 2);
    into_low_ = load_packet<N>(sines + (transposed ? dim / 2 : 0));
    into_high_ = load_packet<N>(sines + (transposed ? 0 : dim / 2));
    RAYGRID_UNROLL
    for (int i = 0; i < N; ++i) {
      into_low_[i] *= transposed ? 1 : -1;
      into_high_[i] *= transposed ? -1 : 1;
    }
  }

  // `target` may be `source`.
  template <class In, class Out>
  RAYGRID_HD void apply(const In* source, Out* target, int dim) const {
    const Packet<In, N> low = load_packet<N>(source);
    const Packet<In, N> high = load_packet<N>(source + dim / 2);
    Packet<Out, N> turned[2];
    RAYGRID_UNROLL
    for (int i = 0; i < N; ++i) {
      const auto a = static_cast<Real>(low[i]);
      const auto b = static_cast<Real>(high[i]);
      turned[0][i] = static_cast<Out>(a * low_cosine_[i] + b * into_low_[i]);
      turned[1][i] = static_cast<Out>(b * high_cosine_[i] + a * into_high_[i]);
    }
    store_packet(target, turned[0]);
    store_packet(target + dim / 2, turned[1]);
  }

 private:
  Packet<Real, N> low_cosine_;
  Packet<Real, N> high_cosine_;
  Packet<Real, N> into_low_;
  Packet<Real, N> into_high_;
};

template <class T>
RAYGRID_HD const T* row_of(const HeadRows& rows, int64_t token, int head) {
  return static_cast<const T*>(rows.values.data) + token * rows.token_stride +
         head * rows.head_stride;
}

inline HeadRows contiguous_rows(ConstArray values, HeadShape shape) {
  return {values, int64_t{shape.heads} * shape.dim, shape.dim};
}

}  // namespace raygrid::attention

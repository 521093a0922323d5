#pragma once

#include "raygrid/encoding.h"

namespace raygrid {

// An order in which to visit a batch's points so that consecutive ones are close together.
struct PointOrder {
  const int* indices = nullptr;
  const int* in_use = nullptr;  // On the device. Zero if the points came in such an order already.

  [[nodiscard]] __device__ const int* indices_or_null() const {
    return indices != nullptr && *in_use != 0 ? indices : nullptr;
  }
};

// Returns no order if sorting would cost more than it saves, or make the sums nondeterministic.
PointOrder order_points(Context& context, int dim, const GridQuery& query);

}  // namespace raygrid

// What the host and OptiX's programs agree on.
#pragma once

#include "mesh/queries.h"

namespace raygrid::mesh {

// Bytes, since a __constant__ variable may have no constructor.
struct alignas(16) OptixParameters {
  char task[sizeof(Task)];
  uint64_t scene;
  int64_t first_row;
};

// Going in: the leg of a reflection. Coming out: t, the leaf or -1, and the instance.
constexpr int kPayloadWords = 3;

}  // namespace raygrid::mesh

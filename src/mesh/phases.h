// Work in phases, each of which ends before the next begins. Code that is written against a Phases
// type runs as separate launches, or on CUDA inside one cooperative kernel.
#pragma once

#include "common/for_each.h"

// Goes before a template over Phases, whose members exist only on the host or only on the device.
#ifdef __NVCC__
#define RAYGRID_ANY_PHASES _Pragma("nv_exec_check_disable")
#else
#define RAYGRID_ANY_PHASES
#endif

namespace raygrid::mesh {

struct Launches {
  Context& context;

  template <class Body>
  void each(int64_t count, const Body& body) const {
    for_each(context, count, body);
  }
  template <class Body>
  void each_warp(int64_t count, const Body& body) const {
    for_each_group<32>(context, count, body);
  }
};

}  // namespace raygrid::mesh

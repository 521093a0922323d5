// Window attention on the CPU as matrix products in float32, for every dtype but float64.
#pragma once

#include "raygrid/attention.h"

namespace raygrid::attention {

// The call's starts must have been checked.
void run_window_blocks(Context& context, const WindowCall& call, Array output, Array log_totals);
void run_window_blocks_backward(Context& context, const WindowCall& call,
                                const WindowGradients& gradients);

}  // namespace raygrid::attention

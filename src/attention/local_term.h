// LePE, the locally enhanced positional encoding: a depthwise convolution of a QuadTree level's
// values, which have their channels last here.
#pragma once

#include "raygrid/attention.h"

namespace raygrid::attention {

void add_local_term(Context& context, const QuadTreeLevel& level, Array message);

// Adds to the values' gradient, and writes the taps'.
void add_local_term_gradients(Context& context, const QuadTreeLevel& level,
                              const QuadTreeGradients& gradients);

}  // namespace raygrid::attention

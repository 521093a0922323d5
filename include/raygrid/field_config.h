// A radiance field's architecture, and the sizes for which the fused kernels are built.
#pragma once

#include <array>
#include <string_view>

namespace raygrid {

// A hash grid feeds the density network. Its outputs, the first of which is the log density, and
// the view direction's spherical harmonics feed the colour network (Mueller et al., 2022).
struct FieldConfig {
  int levels;
  int features;  // Of each level.
  int width;     // Of each hidden layer.
  int latent;    // The density network's outputs.
  int density_layers;
  int colour_layers;
  int view_degree;

  constexpr bool operator==(const FieldConfig&) const = default;

  // Both networks' weights, which have no biases.
  [[nodiscard]] constexpr int weight_count() const {
    const int between = (density_layers + colour_layers - 2) * width;
    return width * (levels * features + between + 2 * latent + view_degree * view_degree + 3);
  }
};

struct FieldSize {
  std::string_view name;
  FieldConfig config;
};

// The first is the default. Python reads this list, so a new size needs only its line here.
inline constexpr std::array kFieldSizes = {
    FieldSize{"base", {8, 4, 64, 16, 1, 2, 4}},
    FieldSize{"large", {12, 4, 64, 16, 1, 3, 4}},
};

}  // namespace raygrid

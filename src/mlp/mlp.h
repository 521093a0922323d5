// Layer shapes and activations of the fully fused MLP: Müller et al., "Real-time Neural Radiance
// Caching for Path Tracing" (2021).
#pragma once

#include <numbers>

#include "common/portable.h"
#include "raygrid/mlp.h"

namespace raygrid {

struct Layer {
  int inputs;
  int outputs;
  int in_tiles;
  int out_tiles;
  int first_weight;
  int first_bias;
  int first_tile;  // Counts kTile x kTile blocks of the layers before.

  [[nodiscard]] RAYGRID_HD constexpr int tiles() const { return in_tiles * out_tiles; }
};

struct MlpLayers {
  MlpShape shape;
  int width_tiles;

  [[nodiscard]] RAYGRID_HD int count() const { return shape.hidden_layers + 1; }

  [[nodiscard]] RAYGRID_HD Layer operator[](int index) const {
    const int in_tiles = divide_up(shape.inputs, kTile);
    if (index == 0) return {shape.inputs, shape.width, in_tiles, width_tiles, 0, 0, 0};
    const bool last = index == shape.hidden_layers;
    return {shape.width,
            last ? shape.outputs : shape.width,
            width_tiles,
            last ? divide_up(shape.outputs, kTile) : width_tiles,
            shape.width * (shape.inputs + (index - 1) * shape.width),
            index * shape.width,
            width_tiles * (in_tiles + (index - 1) * width_tiles)};
  }

  [[nodiscard]] RAYGRID_HD Layer last() const { return (*this)[shape.hidden_layers]; }
  [[nodiscard]] RAYGRID_HD int tiles() const { return last().first_tile + last().tiles(); }
};

template <class Real>
struct Activated {
  Real value;
  Real slope;
};

template <class Real>
RAYGRID_HD Real sigmoid(Real x) {
  return 1 / (1 + std::exp(-x));
}

template <class Real>
RAYGRID_HD Activated<Real> activate(Activation activation, Real x) {
  switch (activation) {
    case Activation::kRelu:
      return {x < 0 ? 0 : x, Real(x > 0)};
    case Activation::kLeakyRelu: {
      const Real slope = x > 0 ? 1 : Real(0.01);
      return {slope * x, slope};
    }
    case Activation::kElu: {
      const Real below = std::expm1(lesser(Real(0), x));
      return {x > 0 ? x : below, below + 1};
    }
    case Activation::kGelu: {
      constexpr auto kInverseRoot2 = static_cast<Real>(std::numbers::sqrt2 / 2);
      constexpr auto kPeak = static_cast<Real>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
      const Real share = (1 + std::erf(x * kInverseRoot2)) / 2;
      return {x * share, share + x * kPeak * std::exp(-x * x / 2)};
    }
    case Activation::kSilu: {
      const Real gate = sigmoid(x);
      return {x * gate, gate * (1 + x * (1 - gate))};
    }
    case Activation::kSigmoid: {
      const Real y = sigmoid(x);
      return {y, y * (1 - y)};
    }
    case Activation::kTanh: {
      const Real y = std::tanh(x);
      return {y, 1 - y * y};
    }
    case Activation::kSoftplus:
      return {greater(Real(0), x) + std::log1p(std::exp(-std::fabs(x))), sigmoid(x)};
    case Activation::kExp: {
      const Real y = std::exp(x);
      return {y, y};
    }
    case Activation::kSine:
      return {std::sin(x), std::cos(x)};
    default:
      return {x, 1};
  }
}

// The CUDA implementations of the public entry points.
bool mlp_is_supported_cuda(const MlpShape& shape, DType dtype);
void mlp_forward_cuda(Context& context, const MlpCall& call, Array outputs);
void mlp_backward_cuda(Context& context, const MlpCall& call, ConstArray output_gradient,
                       const MlpGradients& gradients);

}  // namespace raygrid

// Dense layers on the CPU, for batches small enough to stay in cache. Call inside with_simd.
#pragma once

#include "common/matrix_cpu.h"
#include "mlp/mlp.h"

namespace raygrid {

template <class Real>
class DenseLayer {
 public:
  DenseLayer(const Layer& layer, const Real* all_weights)
      : layer_(layer),
        weights_(layer.out_tiles * kTile, layer.inputs),
        transposed_(layer.in_tiles * kTile, layer.outputs) {
    const Real* source = all_weights + layer.first_weight;
    for (int o = 0; o < layer.outputs; ++o) {
      for (int i = 0; i < layer.inputs; ++i) weights_[o][i] = transposed_[i][o] = *source++;
    }
  }

  [[nodiscard]] const Layer& shape() const { return layer_; }
  [[nodiscard]] Matrix<Real> zero_gradient() const {
    return Matrix<Real>(layer_.out_tiles * kTile, layer_.inputs);
  }

  template <int Bytes>
  void forward(int rows, const Matrix<Real>& x, Matrix<Real>& y) const {
    MatrixProduct<Real>{x[0], x.columns(), 1, transposed_, y, rows, layer_.inputs, false}
        .template run<Bytes>(transposed_.columns());
  }

  template <int Bytes>
  void backward(int rows, const Matrix<Real>& dy, Matrix<Real>& dx) const {
    MatrixProduct<Real>{dy[0], dy.columns(), 1, weights_, dx, rows, layer_.outputs, false}
        .template run<Bytes>(weights_.columns());
  }

  // Here `rows` is the true count, not the padded one.
  template <int Bytes>
  void add_gradient(int rows, const Matrix<Real>& x, const Matrix<Real>& dy,
                    Matrix<Real>& gradient) const {
    const int outputs = round_up(layer_.outputs, kRowMultiple);
    MatrixProduct<Real>{dy[0], 1, dy.columns(), x, gradient, outputs, rows, true}
        .template run<Bytes>(weights_.columns());
  }

  void unpad_into(const Matrix<Real>& gradient, Real* all_gradients) const {
    Real* target = all_gradients + layer_.first_weight;
    for (int o = 0; o < layer_.outputs; ++o) {
      for (int i = 0; i < layer_.inputs; ++i) *target++ += gradient[o][i];
    }
  }

 private:
  Layer layer_;
  Matrix<Real> weights_;
  Matrix<Real> transposed_;
};

template <class Real>
void rectify(int rows, Matrix<Real>& x) {
  Real* values = x[0];
  const int count = rows * x.columns();
  for (int i = 0; i < count; ++i) values[i] = activate(Activation::kRelu, values[i]).value;
}

// Backpropagates through the ReLU that gave `y`.
template <class Real>
void mask_by(int rows, const Matrix<Real>& y, Matrix<Real>& gradient) {
  const Real* __restrict values = y[0];
  Real* __restrict slopes = gradient[0];
  const int count = rows * y.columns();
  for (int i = 0; i < count; ++i) slopes[i] = values[i] > 0 ? slopes[i] : 0;
}

}  // namespace raygrid

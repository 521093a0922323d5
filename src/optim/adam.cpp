// Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015), in one pass that also clears
// the gradients.
#include "common/for_each.h"
#include "common/scalar.h"
#include "raygrid/optim.h"

namespace raygrid {
namespace {

constexpr int kPacket = 4;

struct AdamUpdate {
  AdamSettings settings;
  AdamArrays arrays;
  float gradient_scale;
  float step_size;
  float variance_correction;

  RAYGRID_HD AdamUpdate(const AdamSettings& chosen, const AdamControl& control,
                        const AdamArrays& data)
      : settings(chosen),
        arrays(data),
        gradient_scale(control.gradient_scale),
        step_size(control.learning_rate / warmed(chosen.beta1, control.step)),
        variance_correction(1 / warmed(chosen.beta2, control.step)) {}

  // The bias correction 1 - beta^step, without cancellation.
  RAYGRID_HD static float warmed(float beta, float step) {
    return -std::expm1(step * std::log(beta));
  }

  template <int N>
  RAYGRID_HD void apply(int64_t at, const Packet<float, N>& gradient) const {
    bool touched = !settings.skip_zeros;
    for (int i = 0; i < N; ++i) touched |= gradient[i] != 0;
    if (!touched) return;
    store_packet(arrays.gradients + at, Packet<float, N>{});
    if (gradient_scale == 0) return;
    auto value = load_packet<N>(arrays.parameters + at);
    auto first = load_packet<N>(arrays.first_moments + at);
    auto second = load_packet<N>(arrays.second_moments + at);
    for (int i = 0; i < N; ++i) {
      const bool moves = !settings.skip_zeros || gradient[i] != 0;
      const float scaled = gradient[i] * gradient_scale;
      const float mean = settings.beta1 * first[i] + (1 - settings.beta1) * scaled;
      const float square = settings.beta2 * second[i] + (1 - settings.beta2) * scaled * scaled;
      const float change =
          step_size * mean / (std::sqrt(square * variance_correction) + settings.epsilon);
      first[i] = moves ? mean : first[i];
      second[i] = moves ? square : second[i];
      value[i] = moves ? value[i] - change : value[i];
    }
    store_packet(arrays.parameters + at, value);
    store_packet(arrays.first_moments + at, first);
    store_packet(arrays.second_moments + at, second);
    if (arrays.half_parameters == nullptr) return;
    Packet<Half, N> rounded;
    for (int i = 0; i < N; ++i) rounded[i] = Half(value[i]);
    store_packet(static_cast<Half*>(arrays.half_parameters) + at, rounded);
  }

  // Takes packets first, first + stride, ... below `end`. The last may be partial.
  template <int N>
  RAYGRID_HD void run(int64_t first, int64_t end, int64_t stride) const {
    const int64_t whole = lesser(arrays.count / N, end);
    int64_t packet = first;
    // Prefetches the next gradient packet: most are zero, and the others need three more loads.
    Packet<float, N> next{};
    if (packet < whole) next = load_packet<N>(arrays.gradients + packet * N);
    for (; packet < whole; packet += stride) {
      const auto gradient = next;
      if (packet + stride < whole) next = load_packet<N>(arrays.gradients + (packet + stride) * N);
      apply(packet * N, gradient);
    }
    if (packet >= end) return;
    for (int64_t at = packet * N; at < arrays.count; ++at) {
      apply(at, load_packet<1>(arrays.gradients + at));
    }
  }
};

#ifdef __CUDACC__
__global__ void __launch_bounds__(256)
    adam_kernel(AdamSettings settings, const AdamControl* control, AdamArrays arrays) {
  AdamUpdate(settings, *control, arrays)
      .run<kPacket>(thread_index(), divide_up(arrays.count, kPacket), thread_count());
}
#endif

}  // namespace

void adam_step(Context& context, const AdamSettings& settings, const AdamControl* control,
               const AdamArrays& arrays) {
  require(settings.beta1 >= 0 && settings.beta1 < 1 && settings.beta2 >= 0 && settings.beta2 < 1,
          "betas must be at least 0 and below 1");
  RAYGRID_RETURN_ON_CUDA(
      context, launch(context, adam_kernel,
                      resident_blocks(adam_kernel, divide_up(arrays.count, 256 * kPacket), 256),
                      settings, control, arrays));
  const AdamUpdate update(settings, *control, arrays);
  parallel_ranges(context, divide_up(arrays.count, kPacket), 4096, [&](int64_t begin, int64_t end) {
    with_simd([&](auto /*bytes*/) { update.run<kPacket>(begin, end, 1); });
  });
}

}  // namespace raygrid

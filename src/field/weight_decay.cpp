// Decoupled weight decay (Loshchilov and Hutter, 2019), for a whole round of steps at once.

#include "common/for_each.h"
#include "common/scalar.h"
#include "raygrid/field.h"

namespace raygrid {
namespace {

constexpr int kPacket = 4;

struct Shrink {
  const float* learning_rate;
  float rate;
  float* parameters;
  Half* half_parameters;

  RAYGRID_HD void operator()(int64_t packet) const {
    const int64_t at = packet * kPacket;
    const float kept = std::exp(-*learning_rate * rate);
    auto values = load_packet<kPacket>(parameters + at);
    for (int i = 0; i < kPacket; ++i) values[i] *= kept;
    store_packet(parameters + at, values);
    if (half_parameters == nullptr) return;
    Packet<Half, kPacket> rounded;
    for (int i = 0; i < kPacket; ++i) rounded[i] = Half(values[i]);
    store_packet(half_parameters + at, rounded);
  }
};

}  // namespace

void field_decay(Context& context, const float* learning_rate, float rate, int64_t count,
                 float* parameters, void* half_parameters) {
  require(count % kPacket == 0, "the count of parameters must be a multiple of 4, not ", count);
  for_each(context, count / kPacket,
           Shrink{learning_rate, rate, parameters, static_cast<Half*>(half_parameters)});
}

}  // namespace raygrid

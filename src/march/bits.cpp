// Bit packing, and the Z-order codes of Morton, "A Computer Oriented Geodetic Data Base and a New
// Technique in File Sequencing" (1966).
#include "common/for_each.h"
#include "common/morton.h"
#include "common/scalar.h"
#include "raygrid/march.h"

namespace raygrid {
namespace {

// A row with a coordinate out of range gets the code -1, and that code gives coordinates of -1.
struct MortonEncode {
  const int64_t* coordinates;
  int64_t* codes;

  RAYGRID_HD void operator()(int64_t i) const {
    const int64_t* at = coordinates + 3 * i;
    const bool in_range = ((at[0] | at[1] | at[2]) >> 21) == 0;
    codes[i] = in_range ? static_cast<int64_t>(morton_code(at[0], at[1], at[2])) : -1;
  }
};

struct MortonDecode {
  const int64_t* codes;
  int64_t* coordinates;

  RAYGRID_HD void operator()(int64_t i) const {
    const int64_t code = codes[i / 3];
    coordinates[i] = code < 0 ? -1 : static_cast<int64_t>(collect_bits(code >> (i % 3)));
  }
};

template <class Real>
struct PackBits {
  int64_t count;
  const Real* values;
  Real threshold;
  uint8_t* bits;

  RAYGRID_HD void operator()(int64_t byte) const {
    uint32_t packed = 0;
    for (int bit = 0; bit < 8 && byte * 8 + bit < count; ++bit) {
      if (values[byte * 8 + bit] > threshold) packed |= 1U << bit;
    }
    bits[byte] = static_cast<uint8_t>(packed);
  }
};

}  // namespace

void morton_encode(Context& context, int64_t count, const int64_t* coordinates, int64_t* codes) {
  for_each(context, count, MortonEncode{coordinates, codes});
}

void morton_decode(Context& context, int64_t count, const int64_t* codes, int64_t* coordinates) {
  for_each(context, count * 3, MortonDecode{codes, coordinates});
}

void pack_bits(Context& context, int64_t count, ConstArray values, double threshold,
               uint8_t* bits) {
  with_real(values.dtype, [&]<class Real>(Real) {
    for_each(context, divide_up(count, 8),
             PackBits<Real>{count, data_as<Real>(values), static_cast<Real>(threshold), bits});
  });
}

}  // namespace raygrid

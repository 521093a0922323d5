#include "encoding/grid_points_cpu.h"

namespace raygrid {
namespace {

// This many points are encoded on one level before the next, while that level is in cache.
constexpr int64_t kBlock = 16384;

template <class Kernel, class T = typename Kernel::T>
void gather_range(const Kernel& kernel, const LocatorOf<Kernel>& points, int64_t begin, int64_t end,
                  const T* table, T* encoded) {
  for (int64_t first = begin; first < end; first += kBlock) {
    for (int c = 0; c < kernel.channels(); ++c) {
      const auto where = kernel.channel(c);
      const auto take = [&](int64_t point, bool inside, const auto& batch, int i) {
        typename Kernel::Values sum{};
        if (inside) {
          RAYGRID_UNROLL
          for (int corner = 0; corner < Kernel::kCorners; ++corner) {
            const auto values =
                Kernel::read(table + kernel.table_index(batch.rows[corner][i], where));
            for (int f = 0; f < Kernel::kWidth; ++f) sum[f] += batch.weights[corner][i] * values[f];
          }
        }
        store_packet(encoded + kernel.encoded_index(point, where), Kernel::narrow(sum));
      };
      points.for_each(where.level, first, lesser(first + kBlock, end), take);
    }
  }
}

}  // namespace

void grid_gather(Context& context, const GridLayout& layout, const GridQuery& query,
                 ConstArray table, Array encoded) {
  RAYGRID_RETURN_ON_CUDA(context, grid_gather_cuda(context, layout, query, table, encoded));
  with_grid_kernel(layout, query, table.dtype, [&]<class Kernel>(const Kernel& kernel) {
    using T = typename Kernel::T;
    const T* source = data_as<T>(table);
    T* target = data_as<T>(encoded);
    const LocatorOf<Kernel> points{{layout, query}};
    parallel_ranges(context, query.count, 256, [&](int64_t begin, int64_t end) {
      run_tuned<Kernel>([&] { gather_range(kernel, points, begin, end, source, target); });
    });
  });
}

}  // namespace raygrid

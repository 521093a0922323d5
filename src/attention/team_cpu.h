#pragma once

#include <vector>

#include "attention/team.h"
#include "common/cpu.h"

namespace raygrid::attention {

template <class Real>
class ThreadTeam : public SingleLane {
 public:
  static constexpr int kAbreast = 1;

  // Four siblings, each padded with zeros to whole vectors.
  static int64_t buffer_size(int dim) { return int64_t{4} * round_up(dim, kLanes); }

  ThreadTeam(Real* buffer, int dim) : buffer_(buffer), padded_(round_up(dim, kLanes)) {}

  template <class Bits>
  [[nodiscard]] Bits most(Bits bits) const {
    return bits;
  }

  template <class T>
  void dots(const Siblings<T>& siblings, const RowList<T>& list, Four<Real>* out) const {
    hold(siblings, list.dim);
    for (int c = 0; c < list.count; c += 2) {
      const int rows[2] = {list.rows[c], list.rows[lesser(c + 1, list.count - 1)]};
      Vector sums[2][4] = {};
      // An absent row reads the other one instead, and its sums are discarded.
      const int present = greater(rows[0], rows[1]);
      for (int d = 0; present >= 0 && d < list.dim; d += kLanes) {
        RAYGRID_UNROLL
        for (int i = 0; i < 2; ++i) {
          const Vector values = read(list, rows[i] >= 0 ? rows[i] : present, d);
          RAYGRID_UNROLL
          for (int s = 0; s < 4; ++s) sums[i][s] += at(held(s) + d) * values;
        }
      }
      out[c] = rows[0] >= 0 ? totals_of(sums[0]) : Four<Real>{};
      if (c + 1 < list.count) out[c + 1] = rows[1] >= 0 ? totals_of(sums[1]) : Four<Real>{};
    }
  }

  template <class T, class Put>
  void sums(const Four<Real>* weights, const RowList<T>& list, const Put& put) const {
    for (int d = 0; d < list.dim; d += 2 * kLanes) {
      Vector sums[4][2] = {};
      for (int c = 0; c < list.count; ++c) {
        if (list.rows[c] < 0) continue;
        const Vector values[2] = {read(list, list.rows[c], d),
                                  read(list, list.rows[c], d + kLanes)};
        RAYGRID_UNROLL
        for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] += weights[c][i / 2] * values[i % 2];
      }
      RAYGRID_UNROLL
      for (int s = 0; s < 4; ++s) {
        Real found[2 * kLanes];
        at(found) = sums[s][0];
        at(found + kLanes) = sums[s][1];
        for (int i = 0; i < lesser(2 * kLanes, list.dim - d); ++i) put(s, d + i, found[i]);
      }
    }
  }

  template <class T>
  void scatter(const Four<Real>* weights, const Siblings<T>& siblings, const RowList<T>& list,
               int64_t first, Real* sink) const {
    hold(siblings, list.dim);
    for (int c = 0; c < list.count; ++c) {
      if (list.rows[c] < 0) continue;
      Real* target = sink + first + list.rows[c] * list.stride;
      const Four<Real> w = weights[c];
      for (int d = 0; d < list.dim; d += kLanes) {
        const Vector share = w[0] * at(held(0) + d) + w[1] * at(held(1) + d) +
                             w[2] * at(held(2) + d) + w[3] * at(held(3) + d);
        if (d + kLanes <= list.dim) {
          at(target + d) += share;
        } else {
          for (int i = 0; d + i < list.dim; ++i) target[d + i] += share[i];
        }
      }
    }
  }

 private:
  static constexpr int kLanes = 32 / sizeof(Real);
  using Vector __attribute__((vector_size(32))) = Real;

  using Unaligned __attribute__((vector_size(32), aligned(alignof(Real)), may_alias)) = Real;

  static Unaligned& at(Real* values) { return *reinterpret_cast<Unaligned*>(values); }

  // Zero beyond the row's end.
  template <class T>
  static Vector read(const RowList<T>& list, int row, int channel) {
    const T* source = list.table + row * list.stride + channel;
    Vector values{};
    if (channel + kLanes > list.dim) [[unlikely]] {
      for (int i = 0; channel + i < list.dim; ++i) values[i] = static_cast<Real>(source[i]);
    } else if constexpr (std::is_same_v<T, Real>) {
      return *reinterpret_cast<const Unaligned*>(source);
    } else {
      Real wide[kLanes];
      for (int i = 0; i < kLanes; ++i) wide[i] = static_cast<Real>(source[i]);
      return at(wide);
    }
    return values;
  }

  static Four<Real> totals_of(const Vector* sums) {
    using Narrow __attribute__((vector_size(4 * sizeof(Real)))) = Real;
    Narrow parts[4];
    RAYGRID_UNROLL
    for (int s = 0; s < 4; ++s) {
      if constexpr (kLanes == 8) {
        parts[s] = __builtin_shufflevector(sums[s], sums[s], 0, 1, 2, 3) +
                   __builtin_shufflevector(sums[s], sums[s], 4, 5, 6, 7);
      } else {
        parts[s] = sums[s];
      }
    }
    const auto pairs = [](Narrow a, Narrow b) {
      return Narrow{a[0], a[2], b[0], b[2]} + Narrow{a[1], a[3], b[1], b[3]};
    };
    return reinterpret_bits<Four<Real>>(
        pairs(pairs(parts[0], parts[1]), pairs(parts[2], parts[3])));
  }

  [[nodiscard]] Real* held(int sibling) const { return buffer_ + sibling * padded_; }

  template <class T>
  void hold(const Siblings<T>& siblings, int dim) const {
    for (int s = 0; s < 4; ++s) {
      const int count = siblings.places.has(s) ? dim : 0;
      for (int d = 0; d < count; ++d)
        held(s)[d] = static_cast<Real>(siblings.array[siblings.places[s] + d]);
      std::fill(held(s) + count, held(s) + padded_, Real{0});
    }
  }

  Real* buffer_;
  int padded_;
};

struct ThreadTeams {
  template <class Body>
  static void run(Context& context, const Work& work, const Body& body) {
    using Team = ThreadTeam<typename Body::Real>;
    // Only one thread adds to a head's rows: no atomics, and the same sums on every run.
    const int64_t together = work.scatters ? greater<int64_t>(work.positions, 1) : 1;
    const int64_t items = work.batches * work.heads * work.positions;
    parallel_ranges(
        context, items / together, work.scatters ? 1 : 8, [&](int64_t begin, int64_t end) {
          std::vector<typename Body::Real> buffer(Team::buffer_size(work.dim));
          std::vector<Four<double>> workspace(work.workspace_bytes / sizeof(Four<double>));
          with_fma([&] {
            for (int64_t i = begin * together; i < end * together; ++i) {
              const int64_t owner = i / work.positions;
              const Item item{owner / work.heads, static_cast<int>(owner % work.heads),
                              i % work.positions};
              body(Team(buffer.data(), work.dim), item, workspace.data());
            }
          });
        });
  }

  // Zeroes the sums, and calls produce(sink). It adds up to `terms` values to any one of them.
  template <class Real, class Produce>
  static void summing(Context& /*context*/, Real* sums, int64_t size, int64_t /*terms*/,
                      bool /*deterministic*/, const Produce& produce) {
    std::fill(sums, sums + size, Real{0});
    produce(sums);
  }
};

}  // namespace raygrid::attention

// The sparse score and aggregation products of Tang et al., "QuadTree Attention for Vision
// Transformers" (2022). A team (team.h) takes up to four siblings of one position and head.
#pragma once

#include "attention/team.h"

namespace raygrid::attention {

RAYGRID_HD int64_t index_at(const IndexedCall& call, int64_t place) {
  return call.wide_index ? static_cast<const int64_t*>(call.index)[place]
                         : static_cast<const int32_t*>(call.index)[place];
}

template <class T>
struct IndexedBody {
  using Real = RealOf<T>;

  IndexedCall call;

  // Siblings that share one list.
  struct Batch {
    Square vectors;
    Square scores;  // Of the first candidate.
    int64_t table;
    RowList<T> list;
    Four<Real>* weights;
    bool out_of_range;
  };

  [[nodiscard]] Work work(bool scatters = false) const {
    return {call.batches,
            call.heads,
            call.positions * divide_up(call.siblings, 4),
            call.dim,
            Workspace<Real>::bytes(call.candidates, 1),
            true,
            scatters};
  }

  // Calls take(batch) once if the siblings' lists are equal, as in a quadtree, and else for each.
  template <class Team, class Take>
  RAYGRID_HD void for_each_batch(Team team, Item item, void* memory, const T* table,
                                 const Take& take) const {
    const Workspace<Real> space(memory, call.candidates, 1);
    const int squares = divide_up(call.siblings, 4);
    const int64_t own = squares == 1 ? item.position : item.position / squares;
    const int64_t position = item.batch * call.positions + own;
    const int first = static_cast<int>(item.position - own * squares) * 4;
    const int64_t sibling = position * call.siblings + first;
    const int64_t a_list = int64_t{call.candidates} * call.heads;
    const Square lists =
        Square::in_a_row((call.shared_index ? position : sibling) * a_list + item.head,
                         call.shared_index ? 0 : a_list, 0);
    const int64_t stride = int64_t{call.heads} * call.dim;
    const int64_t own_table = item.batch * call.table_rows * stride + int64_t{item.head} * call.dim;

    for (uint32_t left = (1U << lesser(call.siblings - first, 4)) - 1; left != 0;) {
      bool differing = false;
      bool out_of_range = false;
      team.sync();
      for (int c = team.rank(); c < call.candidates; c += Team::kSize) {
        const int64_t row = index_at(call, lists[lowest_bit(left)] + int64_t{c} * call.heads);
        if (!call.shared_index) {
          // With no branch between them, the reads overlap.
          RAYGRID_UNROLL
          for (int s = 1; s < 4; ++s) {
            const int other = (left >> s & 1U) != 0 ? s : lowest_bit(left);
            differing |= index_at(call, lists[other] + int64_t{c} * call.heads) != row;
          }
        }
        space.rows[c] = row >= 0 && row < call.table_rows ? static_cast<int>(row) : -1;
        out_of_range = out_of_range || space.rows[c] < 0;
      }
      const uint32_t live = team.ballot(differing) == 0 ? left : 1U << lowest_bit(left);
      take(Batch{
          Square::in_a_row(sibling * call.heads + item.head, call.heads, live).times(call.dim),
          Square::in_a_row(sibling * a_list + item.head, a_list, live),
          own_table,
          {table != nullptr ? table + own_table : nullptr, stride, call.dim, space.rows,
           call.candidates},
          space.fours,
          team.ballot(out_of_range) != 0});
      left &= ~live;
    }
  }

  template <class Team>
  RAYGRID_HD void read_scores(Team team, const Batch& batch, const T* scores) const {
    for (int c = team.rank(); c < call.candidates; c += Team::kSize) {
      batch.weights[c] = each_sibling<Real>([&](int s) {
        return batch.scores.has(s)
                   ? static_cast<Real>(scores[batch.scores[s] + int64_t{c} * call.heads])
                   : 0;
      });
    }
  }
};

template <class T>
struct IndexedDots : IndexedBody<T> {
  const T* vectors;
  const T* table;
  T* scores;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    this->for_each_batch(
        team, item, memory, table, [&](const typename IndexedBody<T>::Batch& batch) {
          team.dots(Siblings<T>{vectors, batch.vectors}, batch.list, batch.weights);
          if constexpr (Team::kAbreast == 4) {
            if (this->call.shared_index && this->call.heads % 4 == 0)
              return write_four_heads(team, batch, item.head % 4);
          }
          for (int c = team.rank(); c < batch.list.count; c += Team::kSize) {
            const auto found = batch.weights[c];
            RAYGRID_UNROLL
            for (int s = 0; s < 4; ++s) {
              if (!batch.scores.has(s)) continue;
              scores[batch.scores[s] + int64_t{c} * this->call.heads] =
                  static_cast<T>(batch.list.rows[c] < 0 ? NAN : found[s]);
            }
          }
        });
  }

 private:
  // Heads are adjacent in memory. Four teams, which computed one head each, therefore write one
  // sibling each, so that the writes are contiguous.
  template <class Team>
  RAYGRID_HD void write_four_heads(Team team, const typename IndexedBody<T>::Batch& batch,
                                   int own) const {
    using Real = RealOf<T>;
    const int count = batch.list.count;
    for (int c = team.rank(); c < count; c += Team::kSize) {
      if (batch.list.rows[c] < 0) batch.weights[c] = {{NAN, NAN, NAN, NAN}};
    }
    team.sync_abreast();
    if (!batch.scores.has(own)) return;
    const auto apart = static_cast<int>(Workspace<Real>::bytes(count, 1) / sizeof(Four<Real>));
    for (int c = team.rank(); c < count; c += Team::kSize) {
      const auto heads = each_sibling<T>(
          [&](int head) { return static_cast<T>(batch.weights[(head - own) * apart + c][own]); });
      store_packet(scores + (batch.scores[own] - own + int64_t{c} * this->call.heads), heads);
    }
  }
};

template <class T>
struct IndexedGather : IndexedBody<T> {
  const T* scores;
  const T* table;
  T* vectors;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    this->for_each_batch(
        team, item, memory, table, [&](const typename IndexedBody<T>::Batch& batch) {
          this->read_scores(team, batch, scores);
          team.sums(batch.weights, batch.list, [&](int s, int channel, RealOf<T> sum) {
            if (batch.vectors.has(s))
              vectors[batch.vectors[s] + channel] = static_cast<T>(batch.out_of_range ? NAN : sum);
          });
        });
  }
};

template <class T, class Sink>
struct IndexedScatter : IndexedBody<T> {
  const T* scores;
  const T* vectors;
  Sink sink;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    this->for_each_batch(team, item, memory, nullptr,
                         [&](const typename IndexedBody<T>::Batch& batch) {
                           this->read_scores(team, batch, scores);
                           team.scatter(batch.weights, Siblings<T>{vectors, batch.vectors},
                                        batch.list, batch.table, sink);
                         });
  }
};

enum class Product : std::uint8_t { kDots, kGather, kScatter };

struct IndexedProduct {
  Product product;
  IndexedCall call;
  ConstArray first;
  ConstArray second;
  Array result;
  bool deterministic = false;
};

template <class Teams>
void run_indexed(Context& context, const IndexedProduct& in) {
  with_scalar(in.first.dtype, [&]<class T>(T /*scalar*/) {
    const IndexedBody<T> base{in.call};
    const T* first = data_as<T>(in.first);
    const T* second = data_as<T>(in.second);
    if (in.product == Product::kDots) {
      Teams::run(context, base.work(), IndexedDots<T>{base, first, second, data_as<T>(in.result)});
    } else if (in.product == Product::kGather) {
      Teams::run(context, base.work(),
                 IndexedGather<T>{base, first, second, data_as<T>(in.result)});
    } else {
      const IndexedCall& call = in.call;
      Teams::summing(context, data_as<RealOf<T>>(in.result),
                     call.batches * call.table_rows * call.heads * call.dim,
                     call.positions * call.siblings * call.candidates, in.deterministic,
                     [&]<class Sink>(const Sink& sink) {
                       Teams::run(context, base.work(true),
                                  IndexedScatter<T, Sink>{base, first, second, sink});
                     });
    }
  });
}

void run_indexed_cuda(Context& context, const IndexedProduct& in);

}  // namespace raygrid::attention

// One level of Tang et al., "QuadTree Attention for Vision Transformers" (2022). A team (team.h)
// takes a block of 2 x 2 queries and one head. Their candidate keys are the children of the keys
// that their parent kept. Scores, softmax, top-k and message stay in the team's workspace, and the
// backward pass recomputes them.
#pragma once

#include "attention/local_term.h"
#include "attention/team.h"

namespace raygrid::attention {

// Its arrays are Real, with the channels last.
template <class RealType>
struct LevelBody {
  using Real = RealType;

  QuadTreeLevel level;

  struct Block {
    int64_t parent;  // Of this head, in arrays [B, parents, heads].
    Square queries;  // In arrays [B, queries, heads].
    int64_t table;   // This head's first key and value.
    RowList<Real> keys;
    RowList<Real> values;
    Four<Real>* shares;  // The softmax of each candidate.
  };

  [[nodiscard]] RAYGRID_HD static MapSize above(MapSize size) {
    return {divide_up(size.height, 2), divide_up(size.width, 2)};
  }
  [[nodiscard]] RAYGRID_HD static int area(MapSize size) { return size.height * size.width; }
  [[nodiscard]] RAYGRID_HD static const Real* reals(ConstArray array) {
    return static_cast<const Real*>(array.data);
  }
  [[nodiscard]] RAYGRID_HD static Real* reals(Array array) {
    return static_cast<Real*>(array.data);
  }

  [[nodiscard]] RAYGRID_HD int candidates() const {
    return level.parent_kept != nullptr ? 4 * level.parent_keep : area(level.key_size);
  }
  [[nodiscard]] RAYGRID_HD bool in_fours() const {
    return level.parent_probabilities.data != nullptr;
  }
  [[nodiscard]] RAYGRID_HD Real weight() const {
    return level.weight.data != nullptr ? *reals(level.weight) : 1;
  }
  [[nodiscard]] RAYGRID_HD Real scale() const {
    return 1 / std::sqrt(static_cast<Real>(level.dim));
  }

  // The factor on a candidate's softmax: its parent's probability in variant A, and otherwise 1.
  [[nodiscard]] RAYGRID_HD Real prior(const Block& block, int c) const {
    return in_fours() ? reals(level.parent_probabilities)[block.parent * level.parent_keep + c / 4]
                      : 1;
  }

  [[nodiscard]] Work work(int tables, bool scatters) const {
    return {level.batches,
            level.heads,
            area(above(level.query_size)),
            level.dim,
            Workspace<Real>::bytes(candidates(), tables),
            false,
            scatters};
  }

  // Lists the block's candidates, and takes their softmax.
  template <class Team>
  RAYGRID_HD Block open(Team team, Item item, void* memory, int tables) const {
    const Workspace<Real> space(memory, candidates(), tables);
    const auto [height, width] = level.query_size;
    const int y = static_cast<int>(item.position) / above(level.query_size).width * 2;
    const int x = static_cast<int>(item.position) % above(level.query_size).width * 2;
    const int64_t stride = int64_t{level.heads} * level.dim;
    const int64_t table =
        item.batch * area(level.key_size) * stride + int64_t{item.head} * level.dim;
    const uint32_t row = x + 1 < width ? 3 : 1;
    const Block block{
        (item.batch * area(above(level.query_size)) + item.position) * level.heads + item.head,
        {((item.batch * height + y) * width + x) * level.heads + item.head, level.heads,
         int64_t{width} * level.heads, y + 1 < height ? row * 5 : row},
        table,
        {reals(level.keys) + table, stride, level.dim, space.rows, candidates()},
        {reals(level.values) + table, stride, level.dim, space.rows, candidates()},
        space.fours};
    for (int c = team.rank(); c < candidates(); c += Team::kSize) {
      const int key = level.parent_kept != nullptr ? child_key(block.parent, c) : c;
      const bool hidden = key >= 0 && level.key_mask != nullptr &&
                          !level.key_mask[item.batch * area(level.key_size) + key];
      space.rows[c] = hidden ? -1 : key;
    }
    team.dots(Siblings<Real>{reals(level.queries), block.queries.times(level.dim)}, block.keys,
              block.shares);
    for_each_softmax(team,
                     [&](auto lanes, int first, int end) { softmax(lanes, block, first, end); });
    return block;
  }

  // In variant A each lane takes its own groups of four. Otherwise the team shares one softmax.
  template <class Team, class Take>
  RAYGRID_HD void for_each_softmax(Team team, const Take& take) const {
    if (in_fours()) {
      for (int first = 4 * team.rank(); first < candidates(); first += 4 * Team::kSize)
        take(SingleLane{}, first, first + 4);
    } else {
      take(team, 0, candidates());
    }
    team.sync();
  }

 private:
  [[nodiscard]] RAYGRID_HD int child_key(int64_t parent, int c) const {
    const int kept = level.parent_kept[2 * (parent * level.parent_keep + c / 4)];
    const int y = kept / above(level.key_size).width * 2 + c / 2 % 2;
    const int x = kept % above(level.key_size).width * 2 + c % 2;
    return kept >= 0 && y < level.key_size.height && x < level.key_size.width
               ? y * level.key_size.width + x
               : -1;
  }

  template <class Lanes>
  RAYGRID_HD void softmax(Lanes lanes, const Block& block, int first, int end) const {
    const int* rows = block.keys.rows;
    const Real to_exponent = scale() * static_cast<Real>(kLog2OfE);
    Four<Real> peak{{-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
    for (int c = first + lanes.rank(); c < end; c += Lanes::kSize) {
      const Four<Real> score = block.shares[c];
      if (rows[c] >= 0)
        peak = each_sibling<Real>([&](int s) { return greater(score[s], peak[s]); });
    }
    peak = team_max(lanes, peak);
    Four<Real> total{};
    for (int c = first + lanes.rank(); c < end; c += Lanes::kSize) {
      if (rows[c] < 0) continue;
      const Four<Real> score = block.shares[c];
      const auto raised =
          each_sibling<Real>([&](int s) { return two_to_the((score[s] - peak[s]) * to_exponent); });
      total = each_sibling<Real>([&](int s) { return total[s] + raised[s]; });
      block.shares[c] = raised;
    }
    total = team_sum(lanes, total);
    const auto inverse = each_sibling<Real>([&](int s) { return 1 / total[s]; });
    for (int c = first + lanes.rank(); c < end; c += Lanes::kSize) {
      const Four<Real> raised = block.shares[c];
      if (rows[c] >= 0)
        block.shares[c] = each_sibling<Real>([&](int s) { return raised[s] * inverse[s]; });
    }
  }
};

template <class Real>
struct LevelForward : LevelBody<Real> {
  using Base = LevelBody<Real>;
  using Base::level;
  using Base::reals;
  using Block = typename Base::Block;

  QuadTreeResults results;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    const Block block = this->open(team, item, memory, 1);
    const auto update = [&](const auto& change) {
      for (int c = team.rank(); c < block.keys.count; c += Team::kSize) {
        const Four<Real> share = block.shares[c];
        block.shares[c] = each_sibling<Real>([&](int s) { return change(c, share[s]); });
      }
    };
    if (this->in_fours()) update([&](int c, Real share) { return share * this->prior(block, c); });
    if (level.keep > 0) {
      for (int place = 0; place < level.keep; ++place) keep_best(team, block, place);
      update([&](int /*c*/, Real share) {
        return level.drop_kept && std::signbit(share) ? 0 : std::fabs(share);
      });
    }

    const Square rows = block.queries.times(level.dim);
    const Real* inherited = reals(results.parent_message);
    const Real weight = this->weight();
    team.sums(block.shares, block.values, [&](int s, int channel, Real sum) {
      if (!rows.has(s)) return;
      reals(results.message)[rows[s] + channel] =
          weight * sum + (inherited != nullptr ? inherited[block.parent * level.dim + channel] : 0);
    });
  }

 private:
  using Bits = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;

  // Selects each sibling's most probable candidate, the first on a tie, and marks it by its sign. A
  // lane reads and marks only its own candidates.
  template <class Team>
  RAYGRID_HD void keep_best(Team team, const Block& block, int place) const {
    Bits best[4] = {};
    uint32_t from_end[4] = {};
    const int count = block.keys.count;
    for (int c = team.rank(); c < count; c += Team::kSize) {
      if (block.keys.rows[c] < 0) continue;
      const Four<Real> share = block.shares[c];
      RAYGRID_UNROLL
      for (int s = 0; s < 4; ++s) {
        const Bits rank = std::signbit(share[s]) ? 0 : reinterpret_bits<Bits>(share[s]) + 1;
        from_end[s] = rank > best[s] ? count - c : from_end[s];
        best[s] = greater(rank, best[s]);
      }
    }
    RAYGRID_UNROLL
    for (int s = 0; s < 4; ++s) {
      const uint32_t winner = team.most(team.most(best[s]) == best[s] ? from_end[s] : 0U);
      const int c = winner == 0 ? -1 : count - static_cast<int>(winner);
      if (!block.queries.has(s) || greater(c, 0) % Team::kSize != team.rank()) continue;
      const int64_t slot = block.queries[s] * level.keep + place;
      store_packet(results.kept + 2 * slot,
                   Packet<int32_t, 2>{{c < 0 ? -1 : block.keys.rows[c], c}});
      reals(results.probabilities)[slot] = c < 0 ? 0 : block.shares[c][s];
      if (c >= 0) block.shares[c][s] = -block.shares[c][s];
    }
  }
};

template <class Real, class Sink>
struct LevelBackward : LevelBody<Real> {
  using Base = LevelBody<Real>;
  using Base::level;
  using Base::reals;
  using Block = typename Base::Block;

  QuadTreeGradients gradients;
  Sink sink;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    const Block block = this->open(team, item, memory, 2);
    const int count = block.keys.count;
    const Square rows = block.queries.times(level.dim);
    const Siblings<Real> incoming{reals(gradients.of_message), rows};
    const Real weight = this->weight();
    Four<Real>* slopes = block.shares + count;
    const auto set_slopes = [&](const auto& slope) {
      for (int c = team.rank(); c < count; c += Team::kSize) {
        slopes[c] = each_sibling<Real>([&](int s) { return slope(c, s); });
      }
      team.sync();
    };

    // First the table holds what each value was multiplied by.
    set_slopes([&](int c, int s) {
      return rows.has(s) ? weight * block.shares[c][s] * this->prior(block, c) : 0;
    });
    if (level.drop_kept)
      for_each_kept(team, block, [&](int c, int s, int64_t /*slot*/) { slopes[c][s] = 0; });
    const int64_t values = level.batches * Base::area(level.key_size) * block.values.stride;
    team.scatter(slopes, incoming, block.values, values + block.table, sink);

    // Then the gradient of each probability, and last that of each score.
    team.dots(incoming, block.values, slopes);
    if (level.drop_kept)
      for_each_kept(team, block, [&](int c, int s, int64_t /*slot*/) { slopes[c][s] = 0; });
    Real of_weight = 0;
    set_slopes([&](int c, int s) {
      of_weight += rows.has(s) ? slopes[c][s] * block.shares[c][s] * this->prior(block, c) : 0;
      return slopes[c][s] * weight;
    });
    of_weight = group_sum(team, of_weight);
    if (team.rank() == 0) reals(gradients.of_weight)[block.parent] = of_weight;
    if (gradients.of_probabilities.data != nullptr) {
      for_each_kept(team, block, [&](int c, int s, int64_t slot) {
        slopes[c][s] += reals(gradients.of_probabilities)[slot];
      });
    }
    this->for_each_softmax(team, [&](auto lanes, int first, int end) {
      through_softmax(lanes, block, slopes, first, end);
    });

    team.scatter(slopes, Siblings<Real>{reals(level.queries), rows}, block.keys, block.table, sink);
    team.sums(slopes, block.keys, [&](int s, int channel, Real sum) {
      if (rows.has(s)) reals(gradients.of_queries)[rows[s] + channel] = sum;
    });
    if (gradients.of_parent_message.data == nullptr) return;
    for (int channel = team.rank(); channel < level.dim; channel += Team::kSize) {
      Real sum = 0;
      RAYGRID_UNROLL
      for (int s = 0; s < 4; ++s) sum += rows.has(s) ? incoming.array[rows[s] + channel] : 0;
      reals(gradients.of_parent_message)[block.parent * level.dim + channel] = sum;
    }
  }

 private:
  // Calls take(candidate, sibling, its slot in the kept arrays).
  template <class Team, class Take>
  RAYGRID_HD void for_each_kept(Team team, const Block& block, const Take& take) const {
    for (int i = team.rank(); i < 4 * level.keep; i += Team::kSize) {
      if (!block.queries.has(i % 4)) continue;
      const int64_t slot = block.queries[i % 4] * level.keep + i / 4;
      const int c = gradients.kept[2 * slot + 1];
      if (c >= 0 && c < block.keys.count) take(c, i % 4, slot);
    }
    team.sync();
  }

  template <class Lanes>
  RAYGRID_HD void through_softmax(Lanes lanes, const Block& block, Four<Real>* slopes, int first,
                                  int end) const {
    Four<Real> mean{};
    for (int c = first + lanes.rank(); c < end; c += Lanes::kSize) {
      mean = each_sibling<Real>([&](int s) {
        return mean[s] + (block.queries.has(s) ? block.shares[c][s] * slopes[c][s] : 0);
      });
    }
    mean = team_sum(lanes, mean);
    if (this->in_fours()) {
      reals(gradients.of_parent_probabilities)[block.parent * level.parent_keep + first / 4] =
          mean[0] + mean[1] + mean[2] + mean[3];
    }
    const Real factor = this->scale() * this->prior(block, first);
    for (int c = first + lanes.rank(); c < end; c += Lanes::kSize) {
      slopes[c] = each_sibling<Real>([&](int s) {
        return block.queries.has(s) ? factor * block.shares[c][s] * (slopes[c][s] - mean[s]) : 0;
      });
    }
  }
};

// `Teams::transpose` turns each [batches, rows, columns] into [batches, columns, rows].
template <class T>
struct Transposes {
  int64_t batches;
  int rows;
  struct {
    const T* source;
    int columns;
    RealOf<T>* target;
  } maps[3];
};

// The queries can lie where their results go, since a team has read its own before it writes.
// With no `query_results` they go to scratch memory.
template <class Teams, class Real>
QuadTreeLevel with_channels_last(Context& context, QuadTreeLevel level, Real* query_results) {
  ConstArray* maps[] = {&level.queries, &level.keys, &level.values};
  with_scalar(level.queries.dtype, [&]<class T>(T /*scalar*/) {
    if constexpr (std::is_same_v<RealOf<T>, Real>) {
      if (level.channels_last) return;
      Transposes<T> all{level.batches, level.heads * level.dim, {}};
      for (int i = 0; i < 3; ++i) {
        const int area = LevelBody<Real>::area(i == 0 ? level.query_size : level.key_size);
        Real* copy = i == 0 && query_results != nullptr
                         ? query_results
                         : context.scratch<Real>(all.batches * all.rows * area);
        all.maps[i] = {data_as<T>(*maps[i]), area, copy};
        *maps[i] = {copy, kDTypeOf<Real>};
      }
      Teams::transpose(context, all);
    }
  });
  for (const ConstArray* map : maps) data_as<Real>(*map);
  return level;
}

template <class Teams>
void run_level(Context& context, const QuadTreeLevel& level, const QuadTreeResults& results) {
  with_real(results.message.dtype, [&]<class Real>(Real /*real*/) {
    const LevelBody<Real> base{
        with_channels_last<Teams>(context, level, data_as<Real>(results.message))};
    Teams::run(context, base.work(1, false), LevelForward<Real>{base, results});
    if (level.taps.data != nullptr) add_local_term(context, base.level, results.message);
  });
}

template <class Teams>
void run_level(Context& context, const QuadTreeLevel& level, const QuadTreeGradients& gradients) {
  with_real(gradients.of_message.dtype, [&]<class Real>(Real /*real*/) {
    // Deterministic sums run the teams twice, and the second run needs the queries too.
    Real* room = gradients.deterministic ? nullptr : data_as<Real>(gradients.of_queries);
    const LevelBody<Real> base{with_channels_last<Teams>(context, level, room)};
    const Work work = base.work(2, true);
    const int64_t size = 2 * level.batches * base.area(level.key_size) * level.heads * level.dim;
    Teams::summing(context, data_as<Real>(gradients.of_keys_and_values), size, work.positions,
                   gradients.deterministic, [&]<class Sink>(const Sink& sink) {
                     Teams::run(context, work, LevelBackward<Real, Sink>{base, gradients, sink});
                   });
    if (level.taps.data != nullptr) add_local_term_gradients(context, base.level, gradients);
  });
}

void run_level_cuda(Context& context, const QuadTreeLevel& level, const QuadTreeResults& results);
void run_level_cuda(Context& context, const QuadTreeLevel& level,
                    const QuadTreeGradients& gradients);

}  // namespace raygrid::attention

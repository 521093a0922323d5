// Window attention without tensor cores, on Real rows that have been rotated. A team (team.h) takes
// four consecutive tokens of one head, and goes through their window in chunks, with the online
// softmax of Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
#pragma once

#include "attention/rotary.h"
#include "attention/team.h"

namespace raygrid::attention {

struct Window {
  int first;
  int end;
};

RAYGRID_HD bool covers_the_tokens(const WindowCall& call) {
  return call.starts[0] == 0 && call.starts[call.windows] == call.shape.tokens;
}

// Up to this many windows, reading every start in each warp costs less than another launch.
constexpr int kFewWindows = 256;

// The host cannot check a GPU's starts without waiting, so the kernels do. A whole warp must call
// this. With more windows, an earlier kernel has spoilt the first start if any falls.
RAYGRID_HD bool has_sound_starts(const WindowCall& call) {
  bool sound = covers_the_tokens(call);
#ifdef __CUDA_ARCH__
  const WarpLanes<32> warp{};
  const int count = call.windows <= kFewWindows ? static_cast<int>(call.windows) : 0;
  for (int i = warp.rank(); i < count; i += 32) sound &= call.starts[i] <= call.starts[i + 1];
  sound = warp.ballot(!sound) == 0;
#endif
  return sound;
}

// Clamped, so that it is in range even if the starts are not sound.
RAYGRID_HD Window window_at(const WindowCall& call, int64_t number) {
  const auto tokens = static_cast<int>(call.shape.tokens);
  return {clamp(call.starts[number], 0, tokens), clamp(call.starts[number + 1], 0, tokens)};
}

RAYGRID_HD Window window_with(const WindowCall& call, int token) {
  int64_t low = 0;
  for (int64_t high = call.windows; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (call.starts[middle] <= token ? low : high) = middle;
  }
  return window_at(call, low);
}

template <class RealType>
struct WindowBody {
  using Real = RealType;
  static constexpr int kChunk = 128;

  WindowCall call;

  // Those of a team's tokens that lie in one window.
  struct Part {
    Window window;
    Square tokens;
    int head;
    Real to_exponent;
    Workspace<Real> space;

    [[nodiscard]] RAYGRID_HD Siblings<Real> own(const HeadRows& rows) const {
      return {row_of<Real>(rows, 0, head), tokens.times(rows.token_stride)};
    }
  };

  [[nodiscard]] Work work() const {
    return {1, call.shape.heads, divide_up(call.shape.tokens, 4), call.shape.dim,
            Workspace<Real>::bytes(kChunk, 2)};
  }

  template <class Team, class Take>
  RAYGRID_HD void for_each_part(Team team, Item item, void* memory, const Take& take) const {
    const Workspace<Real> space(memory, kChunk, 2);
    for (int c = team.rank(); c < kChunk; c += Team::kSize) space.rows[c] = c;
    const int first = static_cast<int>(4 * item.position);
    const auto end = static_cast<int>(lesser<int64_t>(int64_t{first} + 4, call.shape.tokens));
    const bool sound = has_sound_starts(call);
    for (int token = first; token < end;) {
      const Window window = sound ? window_with(call, token) : Window{first, end};
      const int next = lesser(window.end, end);
      take(Part{window, Square::in_a_row(token, 1, (1U << (next - token)) - 1), item.head,
                sound ? static_cast<Real>(call.scale * kLog2OfE) : NAN, space});
      token = next;
    }
  }

  [[nodiscard]] RAYGRID_HD RowList<Real> chunk(const Part& part, const HeadRows& rows,
                                               int64_t first) const {
    return {row_of<Real>(rows, first, part.head), rows.token_stride, call.shape.dim,
            part.space.rows, static_cast<int>(lesser<int64_t>(part.window.end - first, kChunk))};
  }

  // result = result * kept + the weighted sum of the chunk's rows; nothing is kept of the first.
  template <class Team>
  RAYGRID_HD void add_rows(Team team, const Part& part, const Four<Real>* weights,
                           const HeadRows& rows, int64_t first, Array result,
                           Four<Real> kept = {{1, 1, 1, 1}}) const {
    team.sums(weights, chunk(part, rows, first), [&](int s, int channel, Real sum) {
      if (!part.tokens.has(s)) return;
      Real& target = static_cast<Real*>(
          result.data)[(part.tokens[s] * call.shape.heads + part.head) * call.shape.dim + channel];
      const Real factor = s < 2 ? (s == 0 ? kept[0] : kept[1]) : (s == 2 ? kept[2] : kept[3]);
      target = first == part.window.first ? sum : target * factor + sum;
    });
  }
};

template <class Real>
struct WindowForward : WindowBody<Real> {
  using Base = WindowBody<Real>;
  using Base::call;

  Array output;
  Real* log_totals;

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    this->for_each_part(team, item, memory, [&](const typename Base::Part& part) {
      Four<Real>* shares = part.space.fours;
      Four<Real> peak{{-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
      Four<Real> total{};
      for (int64_t first = part.window.first; first < part.window.end; first += Base::kChunk) {
        const RowList<Real> keys = this->chunk(part, call.keys, first);
        const auto each_key = [&](const auto& take) {
          for (int c = team.rank(); c < keys.count; c += Team::kSize) {
            const Four<Real> old = shares[c];
            shares[c] = each_sibling<Real>([&](int s) { return take(s, old[s]); });
          }
        };
        team.dots(part.own(call.queries), keys, shares);
        Four<Real> higher = peak;
        each_key([&](int s, Real score) {
          higher[s] = greater(score * part.to_exponent, higher[s]);
          return score * part.to_exponent;
        });
        higher = team_max(team, higher);
        Four<Real> added{};
        each_key([&](int s, Real exponent) {
          const Real raised = two_to_the(exponent - higher[s]);
          added[s] += raised;
          return raised;
        });
        added = team_sum(team, added);
        const auto earlier =
            each_sibling<Real>([&](int s) { return total[s] * two_to_the(peak[s] - higher[s]); });
        total = each_sibling<Real>([&](int s) { return earlier[s] + added[s]; });
        peak = higher;
        const auto inverse = each_sibling<Real>([&](int s) { return 1 / total[s]; });
        each_key([&](int s, Real raised) { return raised * inverse[s]; });
        this->add_rows(team, part, shares, call.values, first, output,
                       each_sibling<Real>([&](int s) { return earlier[s] * inverse[s]; }));
      }
      RAYGRID_UNROLL
      for (int s = 0; s < 4; ++s) {
        if (team.rank() != 0 || !part.tokens.has(s)) continue;
        log_totals[part.head * call.shape.tokens + part.tokens[s]] = peak[s] + std::log2(total[s]);
      }
    });
  }
};

// The tokens are taken once as queries and once as keys, so that no sum is shared between teams.
template <class Real>
struct WindowBackward : WindowBody<Real> {
  using Base = WindowBody<Real>;
  using Base::call;

  WindowGradients gradients;
  const Real* means;  // [heads, tokens]: the output times its gradient.

  template <class Team>
  RAYGRID_HD void operator()(Team team, Item item, void* memory) const {
    this->for_each_part(team, item, memory, [&](const typename Base::Part& part) {
      Four<Real>* shares = part.space.fours;
      Four<Real>* slopes = shares + Base::kChunk;
      for (int as_keys = 0; as_keys < 2; ++as_keys) {
        const HeadRows& others = as_keys != 0 ? call.queries : call.keys;
        const HeadRows& partners = as_keys != 0 ? gradients.of_output : call.values;
        for (int64_t first = part.window.first; first < part.window.end; first += Base::kChunk) {
          const RowList<Real> list = this->chunk(part, others, first);
          team.dots(part.own(as_keys != 0 ? call.keys : call.queries), list, shares);
          team.dots(part.own(as_keys != 0 ? call.values : gradients.of_output),
                    this->chunk(part, partners, first), slopes);
          for (int c = team.rank(); c < list.count; c += Team::kSize) {
            RAYGRID_UNROLL
            for (int s = 0; s < 4; ++s) {
              if (!part.tokens.has(s)) continue;
              const int64_t query =
                  part.head * call.shape.tokens + (as_keys != 0 ? first + c : part.tokens[s]);
              shares[c][s] = two_to_the(shares[c][s] * part.to_exponent -
                                        static_cast<const Real*>(gradients.log_totals.data)[query]);
              slopes[c][s] =
                  shares[c][s] * (slopes[c][s] - means[query]) * static_cast<Real>(call.scale);
            }
          }
          this->add_rows(team, part, slopes, others, first,
                         as_keys != 0 ? gradients.of_keys : gradients.of_queries);
          if (as_keys != 0)
            this->add_rows(team, part, shares, partners, first, gradients.of_values);
        }
      }
    });
  }
};

template <class T>
struct OutputTimesGradient {
  using Real = RealOf<T>;

  HeadShape shape;
  const T* output;
  HeadRows gradient;
  Real* means;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t row) const {
    const int64_t token = row / shape.heads;
    const auto head = static_cast<int>(row - token * shape.heads);
    const T* slopes = row_of<T>(gradient, token, head);
    Real sum = 0;
    for (int d = lanes.rank(); d < shape.dim; d += Lanes::kSize) {
      sum += static_cast<Real>(output[row * shape.dim + d]) * static_cast<Real>(slopes[d]);
    }
    sum = group_sum(lanes, sum);
    if (lanes.rank() == 0) means[head * shape.tokens + token] = sum;
  }
};

// Converts and rotates a call's arrays for the teams, and their results back.
template <class Real>
class AsReals {
 public:
  AsReals(Context& context, HeadShape shape) : context_(context), shape_(shape) {}

  [[nodiscard]] HeadRows input(const HeadRows& rows, Rotary rotary = {}) const {
    if (is_ready(rows.values.dtype, rotary)) return rows;
    const Array copy = scratch();
    rotate(context_, shape_, rows, rotary, false, copy);
    return contiguous_rows({copy.data, copy.dtype}, shape_);
  }

  [[nodiscard]] WindowCall inputs(WindowCall call) const {
    call.queries = input(call.queries, call.rotary);
    call.keys = input(call.keys, call.rotary);
    call.values = input(call.values);
    return call;
  }

  [[nodiscard]] Array room_for(Array result, Rotary rotary = {}) const {
    return is_ready(result.dtype, rotary) ? result : scratch();
  }

  void deliver(Array room, Array result, Rotary rotary = {}) const {
    if (room.data == result.data) return;
    rotate(context_, shape_, contiguous_rows({room.data, room.dtype}, shape_), rotary, true,
           result);
  }

 private:
  static bool is_ready(DType dtype, Rotary rotary) {
    return dtype == kDTypeOf<Real> && rotary.cosines.data == nullptr;
  }
  [[nodiscard]] Array scratch() const {
    return {context_.scratch<Real>(shape_.tokens * shape_.heads * shape_.dim), kDTypeOf<Real>};
  }

  Context& context_;
  HeadShape shape_;
};

template <class Teams>
void run_windows(Context& context, const WindowCall& call, Array output, Array log_totals) {
  with_real(log_totals.dtype, [&]<class Real>(Real /*real*/) {
    const AsReals<Real> reals(context, call.shape);
    const WindowForward<Real> body{
        {reals.inputs(call)}, reals.room_for(output), data_as<Real>(log_totals)};
    Teams::run(context, body.work(), body);
    reals.deliver(body.output, output);
  });
}

template <class Teams>
void run_windows_backward(Context& context, const WindowCall& call, const WindowGradients& given,
                          const void* means) {
  with_real(given.log_totals.dtype, [&]<class Real>(Real /*real*/) {
    const AsReals<Real> reals(context, call.shape);
    const WindowGradients own{given.output,
                              given.log_totals,
                              reals.input(given.of_output),
                              reals.room_for(given.of_queries, call.rotary),
                              reals.room_for(given.of_keys, call.rotary),
                              reals.room_for(given.of_values)};
    const WindowBackward<Real> body{{reals.inputs(call)}, own, static_cast<const Real*>(means)};
    Teams::run(context, body.work(), body);
    reals.deliver(own.of_queries, given.of_queries, call.rotary);
    reals.deliver(own.of_keys, given.of_keys, call.rotary);
    reals.deliver(own.of_values, given.of_values);
  });
}

void run_windows_cuda(Context& context, const WindowCall& call, Array output, Array log_totals);
void run_windows_backward_cuda(Context& context, const WindowCall& call,
                               const WindowGradients& gradients);

// These return false, having done nothing, if tensor cores cannot serve the call.
bool try_tiled_windows(Context& context, const WindowCall& call, Array output, Array log_totals);
bool try_tiled_windows_backward(Context& context, const WindowCall& call,
                                const WindowGradients& gradients, const void* means);

}  // namespace raygrid::attention

// The CPU's kernels for ops/variate.h. Elements are gathered into a batch. Each attempt is then a
// few plain loops, which the compiler vectorises, over the elements that are still rejected.
#pragma once

#include "kernels.h"

namespace fastnoise {
namespace {

// Loops take kTogether elements at a time. Their arithmetic is one long chain, and a CPU is kept
// busy only if the steps of several vectors alternate. This goes before such a loop. GCC does the
// same for a loop that also stores a Flag for each element.
#if defined(__clang__)
#define FASTNOISE_TOGETHER _Pragma("clang loop vectorize_width(kTogether) interleave_count(1)")
#else
#define FASTNOISE_TOGETHER
#endif

template <class Real>
struct Batch {
  int size = 0;
  alignas(64) u32 position[kBatch];  // Its low word. All of a batch have the same high one.
  alignas(64) Real a[kBatch], b[kBatch];
  alignas(64) int index[kBatch];  // Of its result.

  // Becomes the elements at some ascending places of a batch, which may be this one.
  void take(const Batch& from, const int* places, int count) {
    for (int i = 0; i < count; ++i) {
      const int j = places[i];
      position[i] = from.position[j], index[i] = from.index[j], a[i] = from.a[j], b[i] = from.b[j];
    }
    size = count;
  }

  // Adds harmless elements, up to a multiple of a power of two, and returns that.
  FASTNOISE_METHOD int pad(int multiple) {
    const int whole = (size + multiple - 1) & -multiple;
    for (int i = size; i < whole; ++i) position[i] = 0, a[i] = b[i] = 1;
    return whole;
  }
};

using BatchWords = u32[4][kBatch];

// The counters differ only in word 0. It works in whole vectors, so it may run past `size`.
template <class Isa>
FASTNOISE_ONCE void block_of_each(const RoundKeys& keys, const u32 (&counter)[4], const u32* lows,
                                  int size, BatchWords& words) {
  for (int i = 0; i < size; i += Isa::kGroup * Isa::kLanes) {
    typename Isa::Word x[Isa::kGroup][4];
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) {
      x[g][0] = Isa::load_lanes(lows + i + g * Isa::kLanes);
      for (int k = 1; k < 4; ++k) x[g][k] = Isa::splat(counter[k]);
    }
    philox<Isa>(x, afresh(keys));
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) {
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) Isa::store_lanes(x[g][k], k, words[k] + i + g * Isa::kLanes);
    }
  }
}

// All of the work that does not depend on the dtypes in memory.
template <class Isa, class Op, class Real>
class Sampler {
 public:
  using Result = decltype(Op::attempt(Noise<Real>(), Real(), Real(), static_cast<Real*>(nullptr)));
  alignas(64) Result results[kBatch];

  FASTNOISE_ONCE void run(Batch<Real>& batch, const Key& key, u64 high, const Real* constants) {
    set_round_keys(keys_, key.seed);
    stream_ = key.stream ^ Op::kSalt, high_ = high;
    if constexpr (Op::kSearches) {
      Batch<Real> searched;
      int small[kBatch], large[kBatch], found = 0;
      for (int i = 0; i < batch.size; ++i) {  // A branch could not be predicted.
        small[found] = large[i - found] = i;
        found += Op::is_searched(batch.a[i], batch.b[i]);
      }
      searched.take(batch, small, found);
      batch.take(batch, large, batch.size - found);
      if (found) search(searched, constants);
    }
    for (u32 number = 0; batch.size && number < Op::kAttempts; ++number) {
      attempt(batch, number, constants);
    }
  }

 private:
#if defined(__AVX512F__)
  using Flag = u8;
#else  // In narrower registers, 32 float64s at a time would spill.
  using Flag = typename Either<sizeof(Real) == 8, u16, u8>::Type;
#endif
  static constexpr int kTogether = 32 / sizeof(Flag);

  void make_noise(const Batch<Real>& batch, int size, u32 attempt) {
    for (u32 n = 0; n != Op::kBlocks; ++n) {
      u32 counter[4];
      set_counter<Op>(counter, high_ << 32, n, stream_, attempt);
      block_of_each<Isa>(keys_, counter, batch.position, size, words_[n]);
      if constexpr (Op::kTable == kNormalTable) {
        alignas(64) Real t[kBatch];
        for (int i = 0; i < size; ++i) {
          t[i] = Op::template normal_t<Real>(words_[n][0][i], words_[n][1][i]);
        }
        Isa::template quantiles<kNormalTable>(t, z_[n], size);
      }
    }
  }

  FASTNOISE_METHOD Noise<Real> noise(int i) const {
    Noise<Real> noise{};
    FASTNOISE_UNROLL
    for (u32 n = 0; n != Op::kBlocks; ++n) {
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) noise.words[n][k] = words_[n][k][i];
      if constexpr (Op::kTable == kNormalTable) noise.z[n] = z_[n][i];
    }
    return noise;
  }

  // Leaves the rejected elements in the batch.
  void attempt(Batch<Real>& batch, u32 number, const Real* constants) {
    const int size = batch.size, whole = batch.pad(kTogether);
    make_noise(batch, whole, number);
    const Real c[] = {constants[0], constants[1], constants[2], constants[3]};
    alignas(64) Result values[kBatch];
    alignas(64) Flag rejected[kBatch];
    FASTNOISE_TOGETHER
    for (int i = 0; i < whole; ++i) {
      values[i] = Op::attempt(noise(i), batch.a[i], batch.b[i], c);
      rejected[i] = values[i] != values[i];
    }
    int places[kBatch], count = 0;
    for (int i = 0; i < size; ++i) {
      results[batch.index[i]] = values[i];
      places[count] = i, count += rejected[i];
    }
    batch.take(batch, places, count);
  }

  void search(Batch<Real>& batch, const Real* c) {
    const int whole = batch.pad(kTogether);
    make_noise(batch, whole, 0);
    alignas(64) Real rest[kBatch], term[kBatch], count[kBatch], factor[kBatch], slope[kBatch];
    alignas(64) Flag goes_on[kBatch];
    FASTNOISE_TOGETHER
    for (int i = 0; i < whole; ++i) {
      const auto s = Op::start(noise(i).words[0], batch.a[i], batch.b[i]);
      rest[i] = s.rest, term[i] = s.term, count[i] = 0, factor[i] = s.factor, slope[i] = s.slope;
      goes_on[i] = s.rest > 0;
    }
    for (int first = 0; first < whole; first += kTogether) {
      Flag any = 0;
      for (int i = first; i < first + kTogether; ++i) any |= goes_on[i];
      for (u32 k = 1; any && k <= Op::kSteps; k += 4) {
        any = 0;
        FASTNOISE_TOGETHER
        for (int i = first; i < first + kTogether; ++i) {
          typename Op::Search s{rest[i], term[i], count[i], factor[i], slope[i]};
          Op::step(s, k), Op::step(s, k + 1), Op::step(s, k + 2), Op::step(s, k + 3);
          rest[i] = s.rest, term[i] = s.term, count[i] = s.count, any |= s.rest > 0;
        }
      }
    }
    for (int i = 0; i < whole; ++i) {
      count[i] = typename Op::Law(batch.a[i], batch.b[i]).result(count[i], c);
    }
    for (int i = 0; i < batch.size; ++i) results[batch.index[i]] = count[i];
  }

  RoundKeys keys_;
  u64 stream_, high_;
  alignas(64) BatchWords words_[2];
  alignas(64) Real z_[2][kBatch];
};

// It has the methods of a Writer, and holds elements back until it has a batch of them.
template <class Isa, class Op, Dtype dtype>
class VariateWriter {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = Held<dtype>;
  static constexpr Dtype kScaleType = Op::scale_type(dtype), kShiftType = Op::shift_type(dtype);

 public:
  explicit VariateWriter(const Draw& draw) : draw_(draw) {}
  ~VariateWriter() { flush(); }

  void tile(const Pieces& pieces, Steps at, u64 width, u64 count) {
    for (u64 j = 0; j < width; ++j, advance(at, pieces.across.steps, 1)) {
      run(pieces.view, at, pieces.run.steps, count, 0);
    }
  }

  u64 short_runs(const Pieces& pieces, Steps at, const Steps&, u64) {
    return run(pieces.view, at, pieces.run.steps, pieces.run.size, 0), 1;
  }

  void run(const View& view, Steps at, const Steps& step, u64 count, u64) {
    if (at.key != key_index_) flush(), key_index_ = at.key;
    for (const u64 offset = key().offset + view.start; count;) {
      const u64 position = offset + at.position, before_carry = (1ull << 32) - u32(position);
      if (position >> 32 != high_) flush(), high_ = position >> 32;
      const int first = batch_.size, n = int(least(least(count, before_carry), u64(kBatch - first)));
      const u64 out = view.address + at.out * sizeof(Stored), pitch = step.out * sizeof(Stored);
      for (int i = 0; i < n; ++i) {
        batch_.position[first + i] = u32(position) + u32(i);
        out_[first + i] = out + u64(i) * pitch;
      }
      if (Op::kScales) read(scales_ + first, view.scales, at.scale, step.scale, n);
      if (Op::kShifts) read(shifts_ + first, view.shifts, at.shift, step.shift, n);
      advance(at, step, u64(n));
      count -= u64(n);
      if ((batch_.size += n) == kBatch) flush();
    }
  }

 private:
  Key key() const { return draw_.keys ? load<Key>(draw_.keys, key_index_) : draw_.key; }

  template <class T>
  static void read(T* to, u64 address, u64 first, u64 stride, int n) {
    address += first * sizeof(T);
    if (stride == 1) memcpy(to, reinterpret_cast<const void*>(address), size_t(n) * sizeof(T));
    else gather(to, address, stride, n);
  }

  // An operand that is not given is a constant.
  template <bool given, Dtype type>
  static void widen(Held<type>* held, Real constant, Real* to, int n) {
    if constexpr (!given) {
      for (int i = 0; i < n; ++i) to[i] = constant;
    } else if constexpr (type == kFloat16) {
      alignas(64) float wide[kBatch];
      for (int i = n; i % 16; ++i) held[i] = 0;
      for (int i = 0; i < n; i += 16) Isa::from_float16(held + i, wide + i);
      for (int i = 0; i < n; ++i) to[i] = wide[i];
    } else if constexpr (type == kBfloat16) {
      for (int i = 0; i < n; ++i) to[i] = from_bfloat16(held[i]);
    } else {
      for (int i = 0; i < n; ++i) to[i] = Real(held[i]);
    }
  }

  void flush() {
    const int n = batch_.size;
    if (!n) return;
    const Real* const c = constants(draw_, Real());
    widen<Op::kScales, kScaleType>(scales_, c[kScale], batch_.a, n);
    widen<Op::kShifts, kShiftType>(shifts_, c[kShift], batch_.b, n);
    for (int i = 0; i < n; ++i) batch_.index[i] = i;
    sampler_.run(batch_, key(), high_, c);
    batch_.size = 0;
    alignas(64) Stored results[kBatch];
    if constexpr (dtype == kFloat16) {
      alignas(64) float wide[kBatch];
      for (int i = 0; i < n; ++i) wide[i] = float(sampler_.results[i]);
      for (int i = n; i % 16; ++i) wide[i] = 0;
      for (int i = 0; i < n; i += 16) Isa::to_float16(wide + i, results + i);
    } else if constexpr (dtype == kBfloat16) {
      for (int i = 0; i < n; ++i) results[i] = to_bfloat16(float(sampler_.results[i]));
    } else {
      for (int i = 0; i < n; ++i) results[i] = Stored(sampler_.results[i]);
    }
    for (int i = 0; i < n; ++i) store(out_[i], 0, results[i]);
  }

  const Draw& draw_;
  u64 key_index_ = 0, high_ = 0;
  Batch<Real> batch_;
  Sampler<Isa, Op, Real> sampler_;
  alignas(64) u64 out_[kBatch];
  alignas(64) Held<kScaleType> scales_[kBatch];
  alignas(64) Held<kShiftType> shifts_[kBatch];
};

}  // namespace
}  // namespace fastnoise

// The CPU's kernels for ops/variate.h. Elements are gathered into a batch. Each attempt is then a
// few plain loops, which the compiler vectorises, over the elements that are still rejected.
#pragma once

#include "../ops/all.h"
#include "isa.h"

namespace fastnoise {
namespace {

// A variate's arithmetic is one long chain of dependent steps, so a CPU stays busy only if the
// steps of several vectors alternate. Put before a loop, this makes clang take kTogether elements
// at a time. GCC has no such pragma, but it fills a vector of the narrowest type in the loop, so
// there it is enough that the loop also stores a Flag for each element.
#if defined(__clang__)
#define FASTNOISE_TOGETHER _Pragma("clang loop vectorize_width(kTogether) interleave_count(1)")
#else
#define FASTNOISE_TOGETHER
#endif

// The elements that still need a result.
template <class Real>
struct Batch {
  int size = 0;
  alignas(64) u32 position[kBatch];  // The low word. The high one is the same for the whole batch.
  alignas(64) Real first[kBatch], second[kBatch];  // The inputs.
  alignas(64) int index[kBatch];                   // Where the result goes in Sampler::results.

  // Keeps only the elements of `from` at `places`. Those ascend, so `from` may be this batch.
  void take(const Batch& from, const int* places, int count) {
    for (int i = 0; i < count; ++i) {
      const int j = places[i];
      position[i] = from.position[j], index[i] = from.index[j];
      first[i] = from.first[j], second[i] = from.second[j];
    }
    size = count;
  }

  // Appends valid dummy elements up to a `multiple`, a power of two. Returns the padded size.
  FASTNOISE_METHOD int pad(int multiple) {
    const int padded = (size + multiple - 1) & -multiple;
    for (int i = size; i < padded; ++i) position[i] = 0, first[i] = second[i] = 1;
    return padded;
  }
};

using BatchWords = u32[4][kBatch];

// A Philox block for each of `lows`, which take the place of word 0 in `counter`. It works in whole
// vectors, so it may run past `size`.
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

// Turns a batch into results in the working type. Dtypes with one working type share this code.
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
      alignas(64) int is_small[kBatch];
      for (int i = 0; i < batch.size; ++i) {
        is_small[i] = Op::law(batch.first[i], batch.second[i]).is_searched();
      }
      int small[kBatch], large[kBatch], found = 0;
      for (int i = 0; i < batch.size; ++i) {  // Splits the batch, with no branch to mispredict.
        small[found] = large[i - found] = i;
        found += is_small[i];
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
#else  // 32 float64s at a time would not fit narrower registers, so a wider Flag makes it 16.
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

  // Makes one attempt for each element, and leaves only the rejected ones in the batch.
  void attempt(Batch<Real>& batch, u32 number, const Real* constants) {
    const int size = batch.size, padded = batch.pad(kTogether);
    make_noise(batch, padded, number);
    Real c[kConstants];  // No store can alias this copy, so it stays in registers.
    memcpy(c, constants, sizeof c);
    alignas(64) Result values[kBatch];
    alignas(64) Flag rejected[kBatch];
    FASTNOISE_TOGETHER
    for (int i = 0; i < padded; ++i) {
      values[i] = Op::attempt(noise(i), batch.first[i], batch.second[i], c);
      rejected[i] = values[i] != values[i];
    }
    int places[kBatch], count = 0;
    for (int i = 0; i < size; ++i) {
      results[batch.index[i]] = values[i];
      places[count] = i, count += rejected[i];
    }
    batch.take(batch, places, count);
  }

  // The search of ops/counts.h. A group of elements takes four steps at a time until all are done.
  void search(Batch<Real>& batch, const Real* c) {
    const int padded = batch.pad(kTogether);
    make_noise(batch, padded, 0);
    alignas(64) Real rest[kBatch], term[kBatch], count[kBatch], factor[kBatch], slope[kBatch];
    alignas(64) Flag goes_on[kBatch];
    FASTNOISE_TOGETHER
    for (int i = 0; i < padded; ++i) {
      const auto s = Op::start(noise(i).words[0], Op::law(batch.first[i], batch.second[i]));
      rest[i] = s.rest, term[i] = s.term, count[i] = 0, factor[i] = s.factor, slope[i] = s.slope;
      goes_on[i] = s.rest > 0;
    }
    for (int first = 0; first < padded; first += kTogether) {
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
    for (int i = 0; i < padded; ++i) {
      count[i] = Op::law(batch.first[i], batch.second[i]).result(count[i], c);
    }
    for (int i = 0; i < batch.size; ++i) results[batch.index[i]] = count[i];
  }

  RoundKeys keys_;
  u64 stream_, high_;
  alignas(64) BatchWords words_[2];
  alignas(64) Real z_[2][kBatch];
};

// Stands in for a Writer (writer.h). It collects elements from any runs until it has a full batch.
template <class Isa, class Op, Dtype dtype>
class VariateWriter {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = Held<dtype>;
  static constexpr Dtype kFirst = Op::operand_type(dtype, 0), kSecond = Op::operand_type(dtype, 1);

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
      const int first = batch_.size;
      const int n = int(least(least(count, before_carry), u64(kBatch - first)));
      const u64 out = view.address + at.out * sizeof(Stored), pitch = step.out * sizeof(Stored);
      for (int i = 0; i < n; ++i) {
        batch_.position[first + i] = u32(position) + u32(i);
        out_[first + i] = out + u64(i) * pitch;
      }
      if (Op::kInputs > 0) read(first_inputs_ + first, 0, view, at, step, n);
      if (Op::kInputs > 1) read(second_inputs_ + first, 1, view, at, step, n);
      advance(at, step, u64(n));
      count -= u64(n);
      if ((batch_.size += n) == kBatch) flush();
    }
  }

 private:
  Key key() const { return draw_.keys ? load<Key>(draw_.keys, key_index_) : draw_.key; }

  // Copies n elements of input k.
  template <class T>
  static void read(T* to, int k, const View& view, const Steps& at, const Steps& step, int n) {
    const u64 address = view.operands[k] + at.operands[k] * sizeof(T), stride = step.operands[k];
    if (stride == 1) memcpy(to, reinterpret_cast<const void*>(address), size_t(n) * sizeof(T));
    else gather(to, address, stride, n);
  }

  // Converts input k to the working type. One that the operation does not have is 0.
  template <int k, Dtype type = Op::operand_type(dtype, k)>
  static void widen(Held<type>* held, Real* to, int n) {
    if constexpr (k >= Op::kInputs) {
      for (int i = 0; i < n; ++i) to[i] = 0;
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

  // Draws the collected elements and stores them.
  void flush() {
    const int n = batch_.size;
    if (!n) return;
    widen<0>(first_inputs_, batch_.first, n);
    widen<1>(second_inputs_, batch_.second, n);
    for (int i = 0; i < n; ++i) batch_.index[i] = i;
    sampler_.run(batch_, key(), high_, constants_of<Real>(draw_, dtype).rounded);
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
  alignas(64) u64 out_[kBatch];  // Each element's address.
  alignas(64) Held<kFirst> first_inputs_[kBatch];
  alignas(64) Held<kSecond> second_inputs_[kBatch];
};

}  // namespace
}  // namespace fastnoise

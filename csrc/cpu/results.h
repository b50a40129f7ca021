// The second half of a CPU kernel: applies an operation's `finish` to a batch of values and their
// operands, and stores the results in the output's dtype.
#pragma once

#include "sums.h"

namespace fastnoise {
namespace {

template <class Isa, class Op, Dtype dtype>
class Results {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = typename TypesOf<Op, dtype>::Stored;
  using Input = typename TypesOf<Op, dtype>::Input;
  using Value = ValueOf<Op, dtype>;

 public:
  explicit Results(const Draw& draw) : c_(constants_of<Real>(draw, dtype)) {}

  // For a sum: unless it is null, the next elements are rounded stochastically with these words.
  const u32* rounding_words = nullptr;

  // Writes n elements of a view. `at` locates the first, and `step` leads to the next. Whatever is
  // strided goes through a buffer, so that the arithmetic is in vectors and never branches.
  void write(const Value* __restrict z, int n, const View& view, const Steps& at,
             const Steps& step) const {
    alignas(64) Stored results[kBatch];
    const u64 address = view.address + at.out * sizeof(Stored);
    if constexpr (Op::kIsNormal && sizeof(Stored) > 2) {  // One fma is not worth the buffer.
      const bool has_operands = view.operands[0] || view.operands[1];
      if (!has_operands && step.out != 1) return write_strided_normals(z, n, address, step.out);
    }
    const u64 out = step.out == 1 ? address : reinterpret_cast<u64>(results);
    if (Op::kReadsOutput && step.out != 1) gather(results, address, step.out, n);
    write_contiguous(z, n, out, view, at, step);
    if (step.out != 1) scatter(results, address, step.out, n);
  }

  // The same for n contiguous elements at `out`. The view only locates the operands.
  void write_contiguous(const Value* __restrict z, int n, u64 out, const View& view,
                        const Steps& at, const Steps& step) const {
    if constexpr (Op::kIsNormal) {
      write_normals(z, n, out, view, at, step);
    } else if constexpr (Op::kInputs) {
      alignas(64) Input buffer[kBatch];
      const u64 input = view.operands[0] + at.operands[0] * sizeof(Input);
      write_with_input(z, n, out, contiguous(buffer, input, step.operands[0], n));
    } else {
      write_each(z, n, out);
    }
  }

  // The same for a normal draw. An operand that is absent counts as a constant one: a factor of 1,
  // or the draw's own shift.
  FASTNOISE_METHOD void write_normals(const Value* __restrict z, int n, u64 out, const View& view,
                                      const Steps& at, const Steps& step) const {
    const auto address = [&](int k, const Real& absent) {
      return view.operands[k] ? view.operands[k] + at.operands[k] * sizeof(Real)
                              : reinterpret_cast<u64>(&absent);
    };
    const auto write_with = [&](auto scale_of, [[maybe_unused]] auto shift_of) {
      [[maybe_unused]] alignas(64) float old[kBatch];
      if constexpr (Op::kReadsOutput) write_each(z, n, out, scale_of, reader<Stored>(out, n, old));
      else write_each(z, n, out, scale_of, shift_of);
    };
    const Real one = 1, scale = c_.rounded[Op::kScale];
    u64 factors = address(0, one), shifts = address(1, c_.rounded[Op::kShift]);
    if (!step.operands[0] && !step.operands[1]) {
      const auto same = [](Real value) { return [value](u64) { return value; }; };
      return write_with(same(scale * load<Real>(factors, 0)), same(load<Real>(shifts, 0)));
    }
    alignas(64) Real factor_buffer[kBatch], shift_buffer[kBatch];
    factors = contiguous(factor_buffer, factors, step.operands[0], n);
    if (!Op::kReadsOutput) shifts = contiguous(shift_buffer, shifts, step.operands[1], n);
    write_with([=](u64 i) { return scale * load<Real>(factors, i); },
               [=](u64 i) { return load<Real>(shifts, i); });
  }

  // The same for an operation with an input, which is contiguous too.
  FASTNOISE_METHOD void write_with_input(const Value* __restrict z, int n, u64 out,
                                         u64 input) const {
    alignas(64) float inputs[kBatch];
    const auto input_of = reader<Input>(input, n, inputs);
    if constexpr (Op::kReadsOutput) {  // A loop of its own, since an fma may not vectorise.
      alignas(64) float old[kBatch], combined[kBatch];
      const auto old_of = reader<Stored>(out, n, old);
      for (int i = 0; i < n; ++i) combined[i] = Op::combine(c_, input_of(i), old_of(i));
      write_each(z, n, out, [&combined](u64 i) { return combined[i]; });
    } else {
      write_each(z, n, out, input_of);
    }
  }

 private:
  void write_strided_normals(const Value* __restrict z, int n, u64 out, u64 stride) const {
    const Real scale = c_.rounded[Op::kScale], shift = c_.rounded[Op::kShift];
#if defined(__clang__)
#pragma clang loop vectorize(disable) unroll_count(4)
#endif
    for (u64 i = 0; i < u64(n); ++i) {
      const Real base = Op::kReadsOutput ? load<Real>(out, i * stride) : shift;
      store(out, i * stride, Op::finish(z[i], c_, scale, base));
    }
  }

  // float16 is converted 16 values at a time. Before n values are put in a buffer, this zeroes
  // their last group if they will not fill it.
  template <class T>
  FASTNOISE_INLINE void pad(T (&buffer)[kBatch], int n) {
    if (n % 16) memset(buffer + (n & (kBatch - 16)), 0, 16 * sizeof(T));
  }

  // A function that gives element i of n contiguous ones. 16-bit ones have the output's dtype, and
  // are widened to float. For float16 that is a stage of its own, which fills `buffer`.
  template <class T>
  FASTNOISE_INLINE auto reader(u64 address, [[maybe_unused]] int n,
                               [[maybe_unused]] float* buffer) {
    if constexpr (sizeof(T) != 2) {
      return [address](u64 i) { return load<T>(address, i); };
    } else if constexpr (dtype == kBfloat16) {
      return [address](u64 i) { return from_bfloat16(load<T>(address, i)); };
    } else {
      alignas(64) u16 half[kBatch];
      pad(half, n);
      for (int i = 0; i < n; ++i) half[i] = load<T>(address, i);
      for (int i = 0; i < n; i += 16) Isa::from_float16(half + i, buffer + i);
      return [buffer](u64 i) { return buffer[i]; };
    }
  }

  // Each of `arguments` is a function from an element's index to one argument of Op::finish.
  template <class... Arguments>
  FASTNOISE_METHOD void write_each(const Value* __restrict z, int n, u64 out,
                                   Arguments... arguments) const {
    // Stores to `out` cannot alias these copies, so they stay in registers.
    Real rounded[kConstants];
    u64 exact[kMostIntegers];
    memcpy(rounded, c_.rounded, sizeof rounded), memcpy(exact, c_.exact, sizeof exact);
    const Constants<Real> c{rounded, exact, dtype};
    const auto result = [&](int i) { return Op::finish(z[i], c, arguments(i)...); };
    if constexpr (Op::kSums && sizeof(Stored) == 2) {
      if (const u32* const words = rounding_words) {
        const auto stochastic = [&](int i) { return Round::finish(words[i], c, result(i)); };
        return store_each<true>(n, out, stochastic);
      }
    }
    store_each<std::is_base_of_v<Round, Op>>(n, out, result);
  }

  // Stores result(i) for each element. If `is_rounded`, stochastic rounding has made those.
  template <bool is_rounded, class Result>
  FASTNOISE_INLINE void store_each(int n, u64 out, const Result& result) {
    if constexpr (dtype == kFloat16) {
      alignas(64) u16 half[kBatch];
      alignas(64) float y[kBatch];
      pad(y, n);
      for (int i = 0; i < n; ++i) y[i] = result(i);
      for (int i = 0; i < n; i += 16) Isa::to_float16(y + i, half + i);
      for (int i = 0; i < n; ++i) store(out, i, half[i]);
    } else {
      const auto narrowed = [&](int i) {
        // Stochastic rounding has already cleared the low half.
        if constexpr (is_rounded && dtype == kBfloat16) return u16(bit_cast<u32>(result(i)) >> 16);
        else if constexpr (dtype == kBfloat16) return to_bfloat16(result(i));
        else return Stored(result(i));
      };
      int i = 0;
#if defined(__clang__)  // Left to itself it takes so many at a time that short runs stay scalar.
      constexpr int kAtOnce = Isa::kLanes > 1 ? 2 * sizeof(typename Isa::Word) / sizeof(Real) : 16;
#pragma clang loop vectorize(assume_safety) vectorize_width(kAtOnce) interleave_count(1)
      for (; i < (n & -kAtOnce); ++i) store(out, i, narrowed(i));
#endif
      FASTNOISE_ELEMENTWISE
      for (; i < n; ++i) store(out, i, narrowed(i));
    }
  }

  const Constants<Real> c_;
};

}  // namespace
}  // namespace fastnoise

// What the AVX2 and AVX-512 paths share.
#pragma once

#include "lanes.h"
#include "path.h"

namespace fastnoise {
namespace {

struct X86 {
  static void to_float16(const float* in, u16* out) {
    for (int i = 0; i < 16; i += 8) {
      const __m128i half = _mm256_cvtps_ph(_mm256_load_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_store_si128(reinterpret_cast<__m128i*>(out + i), half);
    }
  }

  static void from_float16(const u16* in, float* out) {
    for (int i = 0; i < 16; i += 8) {
      const __m128i half = _mm_load_si128(reinterpret_cast<const __m128i*>(in + i));
      _mm256_store_ps(out + i, _mm256_cvtph_ps(half));
    }
  }

  // Writes the float64 values of n positions to `address`, or with `finished` the results of a
  // normal draw. n is a multiple of 4. Philox is limited by the multipliers and the table by loads,
  // so the two are interleaved: between the rounds for 32 positions come the look-ups for those
  // kLag positions earlier, whose values of t wait in a ring buffer.
  static constexpr bool kWholeWideBatch = true;
  template <class Isa, class Op, bool finished>
  static void wide_batch(const RoundKeys& keys, u64 block, u64 stream, u64 n,
                         const double* constants, u64 address) {
    static_assert(Isa::kLanes == 8);
    constexpr u64 kLag = 64, kRing = 128;
    alignas(64) double t[kRing];
    const __m256d scale = _mm256_set1_pd(constants[Normal::kScale]);
    const __m256d shift = _mm256_set1_pd(constants[Normal::kShift]);
    const auto four = [&](u64 place, u64 i) {
      double* const out = reinterpret_cast<double*>(address + i * sizeof(double));
      __m256d z = four_quantiles<Op::kTable>(t + place);
      if (finished) z = _mm256_fmadd_pd(scale, z, Op::kReadsOutput ? _mm256_loadu_pd(out) : shift);
      _mm256_storeu_pd(out, z);
    };
    const auto thirty_two = [&](u64 i, auto meanwhile) {
      typename Isa::Word x[2][4];
      counters<Isa>(x[0], u32(block) + u32(i / 4), counter_high<Op>(block, false), stream);
      counters<Isa>(x[1], u32(block) + u32(i / 4), counter_high<Op>(block, true), stream);
      FASTNOISE_UNROLL
      for (u64 round = 0; round < 10; ++round) {
        philox_round<Isa>(x, keys.k[round]);
        if (round >= 2) meanwhile(4 * (round - 2));
      }
      Isa::template from_blocks<Isa, Op>(x, constants, t + i % kRing);
    };
    u64 i = 0;
    for (; i < n && i < kLag; i += 32) thirty_two(i, [](u64) {});
    for (; i < n; i += 32) {
      thirty_two(i, [&](u64 j) { four((i - kLag) % kRing + j, i - kLag + j); });
    }
    for (i = i < kLag ? 0 : i - kLag; i < n; i += 4) four(i % kRing, i);
  }

  // From eight blocks of w and eight of v to 32 values of t.
  template <class Isa, class Op>
  FASTNOISE_INLINE void from_blocks(const Lanes::Word (&x)[2][4], const double* constants,
                                    double* __restrict t) {
    alignas(64) u32 w[32], v[32];
    Isa::store(x[0], w);
    Isa::store(x[1], v);
    for (int j = 0; j < 32; ++j) t[j] = Op::from_words(w[j], v[j], constants);
  }

  template <Table table>
  static void quantiles(const double* t, double* z, int n) {
    for (int i = 0; i < n; i += 4) _mm256_store_pd(z + i, four_quantiles<table>(t + i));
  }

  // Looks four values up. It loads their rows and transposes them, since gather instructions are
  // slower on most chips.
  template <Table table>
  FASTNOISE_INLINE __m256d four_quantiles(const double* t) {
    static_assert(table == kNormalTable || table == kExponentialTable);
    const auto* const first = table == kNormalTable ? tables.f64 : tables.exponential64;
    const __m256d mantissa = _mm256_castsi256_pd(_mm256_set1_epi64x((1ll << 49) - 1));
    const double* row[4];
    for (int j = 0; j < 4; ++j) {
      // The row's address is worked out in scalar registers, which are otherwise idle. Masked, t's
      // top 16 bits are twice (kFirstRow64 + the row's index).
      const u64 top = load<u16>(reinterpret_cast<u64>(t + j), 3);
      const u64 skipped = table == kExponentialTable ? (top >> 15) * 2 * kRows64 : 0;
      const u64 origin = reinterpret_cast<u64>(first) - kFirstRow64 * sizeof *first;
      const u64 half_rows = (top & 0x7FFE) + skipped;
      row[j] = reinterpret_cast<const double*>(origin + half_rows * (sizeof *first / 2));
    }
    const auto pair = [&](int j, int k) {
      const __m256d low = _mm256_castpd128_pd256(_mm_loadu_pd(row[j] + k));
      return _mm256_insertf128_pd(low, _mm_loadu_pd(row[j + 2] + k), 1);
    };
    const __m256d signed_t = _mm256_load_pd(t);
    const __m256d from_one = _mm256_or_pd(_mm256_and_pd(signed_t, mantissa), _mm256_set1_pd(1));
    const __m256d x = _mm256_sub_pd(from_one, _mm256_set1_pd(1.0625));
    __m256d sum = _mm256_unpackhi_pd(pair(0, 7), pair(1, 7));
    FASTNOISE_UNROLL
    for (int k = 6; k >= 0; k -= 2) {
      const __m256d even = pair(0, k), odd = pair(1, k);
      sum = _mm256_fmadd_pd(sum, x, _mm256_unpackhi_pd(even, odd));
      sum = _mm256_fmadd_pd(sum, x, _mm256_unpacklo_pd(even, odd));
    }
    if constexpr (table == kExponentialTable) return sum;
    return _mm256_xor_pd(sum, _mm256_and_pd(signed_t, _mm256_set1_pd(-0.0)));
  }
};

}  // namespace
}  // namespace fastnoise

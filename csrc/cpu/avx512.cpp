#include "cpu.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX512
#include "avx512_normals.h"

namespace fastnoise {
namespace {

struct Avx512 : Lanes, X86 {
  static constexpr int kLanes = 8, kGroup = 4;
  static constexpr _MM_PERM_ENUM kSwap = _MM_PERM_CDAB;

  // Eight consecutive counters, in the lanes from which store() writes their blocks in order.
  static Word count(u32 first) {
    return _mm512_add_epi32(splat(first), _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7));
  }
  static void store(const Word (&x)[4], u32* out) {
    const Word front = _mm512_mask_shuffle_epi32(x[0], opaque(__mmask16(0xAAAA)), x[1], kSwap);
    const Word back = _mm512_mask_shuffle_epi32(x[2], opaque(__mmask16(0xAAAA)), x[3], kSwap);
    _mm512_store_si512(out, _mm512_unpacklo_epi64(front, back));
    _mm512_store_si512(out + 16, _mm512_unpackhi_epi64(front, back));
  }

  static Word load_lanes(const u32* in) {
    const __m256i eight = _mm256_load_si256(reinterpret_cast<const __m256i*>(in));
    const Word places = _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm512_permutexvar_epi32(places, _mm512_castsi256_si512(eight));
  }
  static void store_lanes(Word x, int, u32* out) {
    const Word places = _mm512_castsi256_si512(_mm256_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14));
    const Word packed = _mm512_permutexvar_epi32(places, x);
    _mm256_store_si256(reinterpret_cast<__m256i*>(out), _mm512_castsi512_si256(packed));
  }

  // As X86's, but quicker where t is `signed_uniform`. It needs no conversion from integers: a word
  // that is put in the low bits of a power of two, `base`, is already a double.
  template <class Isa, class Op>
  FASTNOISE_INLINE void from_blocks(const Word (&x)[2][4], const double* constants, double* t) {
    if constexpr (!std::is_base_of_v<Normal, Op> && !std::is_base_of_v<Exponential, Op>) {
      return X86::from_blocks<Isa, Op>(x, constants, t);
    }
    const auto part = [](Word word, double base, double less) {
      const Word low = _mm512_set1_epi64(0xFFFFFFFF), high = _mm512_set1_epi64(bit_cast<i64>(base));
      const Word bits = _mm512_ternarylogic_epi32(word, low, high, 0x6A);  // word & low ^ high
      return _mm512_sub_pd(_mm512_castsi512_pd(bits), _mm512_set1_pd(less));
    };
    __m512d y[4];
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) {
      y[k] = _mm512_add_pd(part(x[0][k], 0x1p52 + 0x1p31, 0x1p52 + 0x1p31),
                           part(x[1][k], 0x1p20, 0x1p20 - 0x1p-33));
    }
    const auto two = [](__m512d front, __m512d back, double* to) {
      const Word order = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
      _mm512_store_pd(to, _mm512_permutex2var_pd(front, order, back));
      const Word rest = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
      _mm512_store_pd(to + 8, _mm512_permutex2var_pd(front, rest, back));
    };
    two(_mm512_unpacklo_pd(y[0], y[1]), _mm512_unpacklo_pd(y[2], y[3]), t);
    two(_mm512_unpackhi_pd(y[0], y[1]), _mm512_unpackhi_pd(y[2], y[3]), t + 16);
  }

  static void swap_pairs(const u32* in, u32* out) {
    _mm512_store_si512(out, _mm512_shuffle_epi32(_mm512_load_si512(in), kSwap));
  }

  static void to_float16(const float* in, u16* out) {
    const __m256i half = _mm512_cvtps_ph(_mm512_load_ps(in), _MM_FROUND_TO_NEAREST_INT);
    _mm256_store_si256(reinterpret_cast<__m256i*>(out), half);
  }

  static void from_float16(const u16* in, float* out) {
    _mm512_store_ps(out, _mm512_cvtph_ps(_mm256_load_si256(reinterpret_cast<const __m256i*>(in))));
  }

  using X86::quantiles;
  template <Table table>
  static void quantiles(const float* t, float* z, int n) {
    if constexpr (table == kNormalTable) normals(t, z, n);
    if constexpr (table == kExponentialTable) exponentials(t, z, n);
  }

  // Every row of the exponential's table follows from 40 of them (see docs/stream.md). Those stay
  // in registers, where a permute looks them up.
  static void exponentials(const float* t, float* z, int n) {
    __m512 below[4][2], above[4];
    for (int k = 0; k < 4; ++k) {
      below[k][0] = _mm512_load_ps(tables.exponential_below[k]);
      below[k][1] = _mm512_load_ps(tables.exponential_below[k] + 16);
      above[k] = _mm512_load_ps(tables.exponential_above[k]);
    }
    for (int i = 0; i < n; i += 16) {
      const Word bits = _mm512_load_si512(t + i), row = _mm512_srli_epi32(bits, 20);
      const __mmask16 negative = opaque(_mm512_test_epi32_mask(bits, splat(0x80000000)));
      const Word held = _mm512_min_epu32(_mm512_max_epu32(row, splat(kFirstRow32 + 288)),
                                         splat(kFirstRow32 + 319));
      const auto coefficient = [&](int k) {
        const __m512 positive = _mm512_permutex2var_ps(below[k][0], held, below[k][1]);
        return _mm512_mask_permutexvar_ps(positive, negative, row, above[k]);
      };
      // Where t < 0, x is abs(t) with its exponent replaced by 30. Each octave that this moves it
      // adds ln 2 to the result.
      const __m512 x = _mm512_castsi512_ps(
          _mm512_mask_ternarylogic_epi32(bits, negative, splat(0x7FFFFF), splat(157 << 23), 0xEA));
      const Word exponent = _mm512_srli_epi32(bits, 23);
      const Word octaves = _mm512_maskz_sub_epi32(negative, splat(256 + 157), exponent);
      const __m512 ln2 = _mm512_set1_ps(0x1.62E43p-1f);
      __m512 sum = _mm512_fmadd_ps(coefficient(3), x, coefficient(2));
      sum = _mm512_fmadd_ps(sum, x, coefficient(1));
      const __m512 first = _mm512_fmadd_ps(_mm512_cvtepi32_ps(octaves), ln2, coefficient(0));
      _mm512_store_ps(z + i, _mm512_fmadd_ps(sum, x, first));
    }
  }

  static void normals(const float* t, float* z, int n) {
    alignas(64) float top[4][64];  // No store can alias this copy, so it stays in registers.
    memcpy(top, tables.top, sizeof top);
    u16 rare[kBatch / 16] = {};
    for (int i = 0; i < n; i += 16) {
      const __m512 each = _mm512_load_ps(t + i);
      _mm512_store_ps(z + i, common_normals(top, each, kTopRowsBegin, rare[i / 16]));
    }
    for_each_set<kBatch>(rare, n, [&](int i) { z[i] = look_up<kNormalTable>(t[i]); });
  }

  // Writes the float32 normals of n positions to `address`, or with `finished` the results of a
  // normal draw. n is a multiple of 16. Philox waits on its multipliers and the table on its
  // permutes, so the two are interleaved: a group's rounds alternate with the look-ups for the
  // group before it. The one value in 128 whose word is small waits for a scalar loop at the end.
  static constexpr int kNormalBatch = 4096;
  template <bool adds, Dtype dtype, bool finished>
  FASTNOISE_ONCE static void normal_batch(const RoundKeys& keys, u64 block, u64 stream, int n,
                                          const float* constants, u64 address, Prefetch soon) {
    constexpr int kStep = 4 * kLanes * kGroup;
    alignas(64) u32 w[kNormalBatch];
    u16 rare[kNormalBatch / 16 + 3];
    const float scale = constants[Normal::kScale], shift = constants[Normal::kShift];
    const auto sixteen = [&](i64 i) FASTNOISE_LAMBDA {
      const u64 out = address + u64(i) * element_bytes(dtype);
      u16 left;  // A bit for each value that is left for later.
      // Above 2^24 in size, t is the word itself: signed_uniform's fraction is lost in rounding.
      const __m512 t = _mm512_cvtepi32_ps(_mm512_load_si512(w + i));
      __m512 y = common_normals(tables.top, t, 0x1p24f, left);
      rare[u64(i) / 16] = left;
      if constexpr (adds) {  // Those elements keep their old values until then.
        const __m512 old = read_sixteen<dtype>(out);
        y = _mm512_mask_mov_ps(_mm512_fmadd_ps(_mm512_set1_ps(scale), y, old), left, old);
      } else if constexpr (finished) {
        y = _mm512_fmadd_ps(_mm512_set1_ps(scale), y, _mm512_set1_ps(shift));
      }
      write_sixteen<dtype, adds>(y, out);
    };
    const auto group = [&](i64 i, auto meanwhile) FASTNOISE_LAMBDA {
      if (soon.address) prefetch(soon.address + soon.bytes * u64(i), soon.bytes * kStep);
      Word x[kGroup][4];
      FASTNOISE_UNROLL
      for (int g = 0; g < kGroup; ++g) {
        const u32 low = u32(block) + u32(i / 4 + g * kLanes);
        counters<Avx512>(x[g], low, counter_high<Normal>(block, false), stream);
      }
      const RoundKeys& later = afresh(keys);
      FASTNOISE_UNROLL
      for (int r = 0; r < 10; ++r) {
        philox_round<Avx512>(x, (r < 3 ? keys : later).k[r]);
        if (r < kStep / 16) meanwhile(16 * r);
      }
      FASTNOISE_UNROLL
      for (int g = 0; g < kGroup; ++g) store(x[g], w + i + 4 * kLanes * g);
    };
    group(0, [](int) {});
    i64 i = 0;
    for (; i + kStep < n; i += kStep) {
      group(i + kStep, [&](int j) FASTNOISE_LAMBDA { sixteen(i + j); });
    }
    for (; i < n; i += 16) sixteen(i);
    memset(rare + n / 16, 0, 3 * sizeof *rare);
    for_each_set<kNormalBatch>(rare, n, [&](int k) {
      const float z = look_up<kNormalTable>(signed_uniform(w[k], w[k ^ 1], 0.f));
      const float base = adds ? read_one<dtype>(address, k) : shift;
      write_one<dtype>(finished ? fused(scale, z, base) : z, address, k);
    });
  }
};

}  // namespace

const Path avx512_path{"avx512", kernels<Avx512>};

}  // namespace fastnoise
#endif

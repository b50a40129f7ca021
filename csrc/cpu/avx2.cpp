#include "cpu.h"

#if FASTNOISE_X86
#define FASTNOISE_AVX2
#include "x86.h"

namespace fastnoise {
namespace {

// Loads the table's rows for two values of t that are four lanes apart. `halves` comes from
// store_rows. A row has 16 bytes, so the upper half of a masked t is its row's offset from `table`.
template <Table which>
FASTNOISE_INLINE __m256 rows(const u16* halves) {
  const u64 table = reinterpret_cast<u64>(by_sign<which>()) - 16 * kFirstRow32;
  const __m128 low = _mm_load_ps(reinterpret_cast<const float*>(table + halves[1]));
  const __m128 high = _mm_load_ps(reinterpret_cast<const float*>(table + halves[9]));
  return _mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
}

// Looks eight values up: loads their rows, transposes them, and evaluates the cubics.
template <Table table>
FASTNOISE_INLINE __m256 cubics(const float* t, const u16* halves) {
  const __m256 r0 = rows<table>(halves), r1 = rows<table>(halves + 2);
  const __m256 r2 = rows<table>(halves + 4), r3 = rows<table>(halves + 6);
  const __m256 low01 = _mm256_unpacklo_ps(r0, r1), high01 = _mm256_unpackhi_ps(r0, r1);
  const __m256 low23 = _mm256_unpacklo_ps(r2, r3), high23 = _mm256_unpackhi_ps(r2, r3);
  const __m256 x = _mm256_load_ps(t);
  __m256 sum = _mm256_shuffle_ps(high01, high23, 0xEE);
  sum = _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(high01, high23, 0x44));
  sum = _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(low01, low23, 0xEE));
  return _mm256_fmadd_ps(sum, x, _mm256_shuffle_ps(low01, low23, 0x44));
}

// These two convert between floats and a tensor's memory, which need not be aligned.
template <Dtype dtype>
FASTNOISE_INLINE __m256 read_eight(const __m256i* in, int j) {
  if constexpr (dtype == kFloat32) return _mm256_castsi256_ps(_mm256_loadu_si256(in + j));
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in) + j);
  if constexpr (dtype == kFloat16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

template <class Op, Dtype dtype>
FASTNOISE_INLINE void write_sixteen(const __m256 (&y)[2], __m256i* out) {
  __m256i bits[] = {_mm256_castps_si256(y[0]), _mm256_castps_si256(y[1])};
  FASTNOISE_UNROLL
  for (int j = 0; j < 2; ++j) {
    if constexpr (dtype == kFloat32) {
      _mm256_storeu_si256(out + j, bits[j]);
    } else if constexpr (dtype == kFloat16) {
      const __m128i half = _mm256_cvtps_ph(y[j], _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out) + j, half);
    } else {  // As to_bfloat16. A result can be NaN only if it depends on the old value.
      if constexpr (Op::kReadsOutput) {
        const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(y[j], y[j], _CMP_UNORD_Q));
        bits[j] = _mm256_blendv_epi8(bits[j], Lanes::splat(0x7FC00000), is_nan);
      }
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits[j], 16), Lanes::splat(1));
      const __m256i bias = _mm256_add_epi32(odd, Lanes::splat(0x7FFF));
      bits[j] = _mm256_srli_epi32(_mm256_add_epi32(bits[j], bias), 16);
    }
  }
  if constexpr (dtype == kBfloat16) {
    _mm256_storeu_si256(out, _mm256_permute4x64_epi64(_mm256_packus_epi32(bits[0], bits[1]), 0xD8));
  }
}

struct Avx2 : Lanes, X86 {
  static constexpr int kLanes = 8, kGroup = 4;

  // Eight consecutive counters, in the lanes from which store() writes their blocks in order.
  static Word count(u32 first) {
    return _mm256_add_epi32(splat(first), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }
  static void store(const Word (&x)[4], u32* out) {
    const auto two = [](Word front, Word back, u32* to) {
      _mm256_store_si256(reinterpret_cast<Word*>(to), pick<0x88>(front, back));
      _mm256_store_si256(reinterpret_cast<Word*>(to + 8), pick<0xDD>(front, back));
    };
    two(pick<0x84>(x[0], x[1]), pick<0x84>(x[2], x[3]), out);
    two(pick<0xDE>(x[0], x[1]), pick<0xDE>(x[2], x[3]), out + 16);
  }

  static Word load_lanes(const u32* in) {
    return _mm256_load_si256(reinterpret_cast<const Word*>(in));
  }
  static void store_lanes(Word x, int k, u32* out) {
    _mm256_store_si256(reinterpret_cast<Word*>(out), k % 2 ? _mm256_shuffle_epi32(x, 0xD8) : x);
  }

  static void swap_pairs(const u32* in, u32* out) {
    for (int i = 0; i < 16; i += 8) {
      const Word words = _mm256_load_si256(reinterpret_cast<const Word*>(in + i));
      _mm256_store_si256(reinterpret_cast<Word*>(out + i), _mm256_shuffle_epi32(words, 0xB1));
    }
  }

  using X86::quantiles;
  template <Table table>
  static void quantiles(const float* t, float* z, int n) {
    alignas(32) u16 halves[2 * kBatch];
    for (int i = 0; i < n; i += 8) store_rows(t + i, halves + 2 * i);
    for (int i = 0; i < n; i += 8) _mm256_store_ps(z + i, cubics<table>(t + i, halves + 2 * i));
  }

  // Stores eight values of t with only their top 12 bits, which select the table's row.
  FASTNOISE_INLINE void store_rows(const float* t, u16* halves) {
    const Word bits = _mm256_castps_si256(_mm256_load_ps(t));
    _mm256_store_si256(reinterpret_cast<Word*>(halves), _mm256_and_si256(bits, splat(0xFFF00000)));
  }

  // Turns n words into values at `address`, or with `finished` into the results of a normal draw.
  // Storing each vector as soon as it is ready lets the wait for memory overlap the arithmetic.
  static constexpr bool kWholeBatch = true;
  template <class Op, Dtype dtype, bool finished>
  static void batch(const u32* w, int n, const float* constants, u64 address) {
    alignas(32) float t[kBatch];
    alignas(32) u16 halves[2 * kBatch];
    for (int i = 0; i < n; i += 16) {
      from_sixteen<Avx2, Op>(w + i, constants, t + i);
      for (int j = i; j < i + 16; j += 8) store_rows(t + j, halves + 2 * j);
    }
    const __m256 scale = _mm256_set1_ps(constants[Normal::kScale]);
    const __m256 shift = _mm256_set1_ps(constants[Normal::kShift]);
    for (i64 i = 0; i < n; i += 16) {
      __m256 z[] = {cubics<Op::kTable>(t + i, halves + 2 * i),
                    cubics<Op::kTable>(t + i + 8, halves + 2 * i + 16)};
      __m256i* const out = reinterpret_cast<__m256i*>(address + u64(i) * element_bytes(dtype));
      FASTNOISE_UNROLL
      for (int j = 0; finished && j < 2; ++j) {
        z[j] = _mm256_fmadd_ps(scale, z[j], Op::kReadsOutput ? read_eight<dtype>(out, j) : shift);
      }
      write_sixteen<Op, dtype>(z, out);
    }
  }
};

}  // namespace

const Path avx2_path{"avx2", kernels<Avx2>};

}  // namespace fastnoise
#endif

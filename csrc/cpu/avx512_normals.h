// The parts of avx512.cpp's float32 normals: the look-up, and the conversions to and from a dtype.
#pragma once

#include "x86.h"

namespace fastnoise {
namespace {

// Hides a value's origin from clang, which would otherwise "simplify" the masked instruction that
// uses it into several slower ones.
template <class T>
FASTNOISE_INLINE T opaque(T x) {
#if defined(__clang__)
  if constexpr (sizeof x == 2) __asm__("" : "+k"(x));
  else __asm__("" : "+v"(x));
#endif
  return x;
}

// Looks t up in the top 64 rows of the normal's table, which permutes can do. The result is right
// only where abs(t) > `above`, which must be at least kTopRowsBegin. The bits of the other lanes
// are set in `rare`, and the caller computes those values again. `rows` is tables.top, or a copy.
constexpr float kTopRowsBegin = 0x1.2p23f;
FASTNOISE_INLINE __m512 common_normals(const float (&rows)[4][64], __m512 t, float above,
                                       u16& rare) {
  const __m512i bits = _mm512_and_si512(_mm512_castps_si512(t), Lanes::splat(0x7FFFFFFF));
  const __m512i row = _mm512_srli_epi32(bits, 20);
  const __mmask16 upper = opaque(_mm512_test_epi32_mask(row, Lanes::splat(32)));
  const __mmask16 lower = opaque(_knot_mask16(upper));
  // The first permute leaves the row numbers in the lanes that the second one fills.
  const auto coefficient = [&](int k) {
    const auto top = [&](int j) { return _mm512_load_si512(rows[k] + 16 * j); };
    const __m512i half = opaque(_mm512_mask2_permutex2var_epi32(top(0), row, lower, top(1)));
    const __m512i all = opaque(_mm512_mask2_permutex2var_epi32(top(2), half, upper, top(3)));
    return _mm512_castsi512_ps(all);
  };
  const __m512 x = _mm512_castsi512_ps(bits);
  __m512 sum = _mm512_fmadd_ps(coefficient(3), x, coefficient(2));
  sum = _mm512_fmadd_ps(sum, x, coefficient(1));
  sum = _mm512_fmadd_ps(sum, x, coefficient(0));
  rare = _mm512_cmp_ps_mask(x, _mm512_set1_ps(above), _CMP_LE_OQ);
  return _mm512_castsi512_ps(  // With t's sign.
      _mm512_ternarylogic_epi32(_mm512_castps_si512(sum), _mm512_castps_si512(t), bits, 0x96));
}

FASTNOISE_INLINE int lowest_bit(u64 bits) {
#if defined(_MSC_VER)
  return int(_tzcnt_u64(bits));
#else
  return __builtin_ctzll(bits);
#endif
}

// Calls `function` with the index of each bit that is set in n bits, which are padded with zeros to
// a multiple of 64. It lists them first, with hardly a branch. A loop of calls for each 64 bits
// would end in a mispredicted branch far more often.
template <int most, class Function>
FASTNOISE_INLINE void for_each_set(const u16* masks, int n, Function function) {
  u16 places[most + 1];
  int count = 0;
  for (int i = 0; i < n; i += 64) {
    u64 bits;
    memcpy(&bits, masks + i / 16, sizeof bits);
    do {
      places[count] = u16(i + lowest_bit(bits | 1ull << 63));
      count += bits != 0;
    } while (bits &= bits - 1);
  }
  for (int k = 0; k < count; ++k) function(places[k]);
}

// These four convert between floats and a tensor's memory, which need not be aligned.
template <Dtype dtype>
FASTNOISE_INLINE float read_one(u64 address, u64 index) {
  if constexpr (dtype == kFloat32) return load<float>(address, index);
  else if constexpr (dtype == kBfloat16) return from_bfloat16(load<u16>(address, index));
  else return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(load<u16>(address, index))));
}

template <Dtype dtype>
FASTNOISE_INLINE void write_one(float y, u64 address, u64 index) {
  if constexpr (dtype == kFloat32) store(address, index, y);
  else if constexpr (dtype == kBfloat16) store(address, index, to_bfloat16(y));
  else store(address, index, u16(_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(y), 0))));
}

template <Dtype dtype>
FASTNOISE_INLINE __m512 read_sixteen(u64 address) {
  if constexpr (dtype == kFloat32) return _mm512_loadu_ps(reinterpret_cast<const float*>(address));
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address));
  if constexpr (dtype == kFloat16) return _mm512_cvtph_ps(bits);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

template <Dtype dtype, bool may_be_nan>
FASTNOISE_INLINE void write_sixteen(__m512 y, u64 address) {
  __m256i* const halves = reinterpret_cast<__m256i*>(address);
  if constexpr (dtype == kFloat32) {
    _mm512_storeu_ps(reinterpret_cast<float*>(address), y);
  } else if constexpr (dtype == kFloat16) {
    _mm256_storeu_si256(halves, _mm512_cvtps_ph(y, _MM_FROUND_TO_NEAREST_INT));
  } else {  // As to_bfloat16.
    const __m512i bits = _mm512_castps_si512(y);
    const __mmask16 odd = _mm512_test_epi32_mask(bits, Lanes::splat(0x10000));
    const __m512i tie_down = _mm512_add_epi32(bits, Lanes::splat(0x7FFF));
    __m512i sum = _mm512_mask_add_epi32(tie_down, opaque(odd), bits, Lanes::splat(0x8000));
    if constexpr (may_be_nan) {
      const __mmask16 is_nan = _mm512_cmp_ps_mask(y, y, _CMP_UNORD_Q);
      sum = _mm512_mask_mov_epi32(sum, is_nan, Lanes::splat(0x7FC00000));
    }
    const __m512i high_halves = _mm512_castsi256_si512(
        _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31));
    _mm256_storeu_si256(halves, _mm512_castsi512_si256(_mm512_permutexvar_epi16(high_halves, sum)));
  }
}

}  // namespace
}  // namespace fastnoise

#include "cpu.h"

#if FASTNOISE_ARM
#include <arm_neon.h>

#include "path.h"

namespace fastnoise {
namespace {

struct Neon {
  using Word = uint32x4_t;
  static constexpr int kLanes = 4, kGroup = 4;

  static void multiply(Word x, u32 m, Word& high, Word& low) {
    const Word front = vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(x), m));
    const Word back = vreinterpretq_u32_u64(vmull_high_n_u32(x, m));
    high = vuzp2q_u32(front, back);
    low = vuzp1q_u32(front, back);
  }
  static Word mix(Word a, Word b, u32 key) { return veorq_u32(a, veorq_u32(b, splat(key))); }
  static Word splat(u32 x) { return vdupq_n_u32(x); }
  static Word count(u32 first) {
    static constexpr u32 lanes[] = {0, 1, 2, 3};
    return vaddq_u32(splat(first), vld1q_u32(lanes));
  }
  static void store(const Word (&x)[4], u32* out) {
    const uint32x4x4_t words = {{x[0], x[1], x[2], x[3]}};
    vst4q_u32(out, words);
  }

  static Word load_lanes(const u32* in) { return vld1q_u32(in); }
  static void store_lanes(Word x, int, u32* out) { vst1q_u32(out, x); }

  static void swap_pairs(const u32* in, u32* out) {
    for (int i = 0; i < 16; i += 4) vst1q_u32(out + i, vrev64q_u32(vld1q_u32(in + i)));
  }

  static void to_float16(const float* in, u16* out) {
    for (int i = 0; i < 16; i += 4) {
      vst1_u16(out + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(in + i))));
    }
  }

  static void from_float16(const u16* in, float* out) {
    for (int i = 0; i < 16; i += 4) {
      vst1q_f32(out + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(in + i))));
    }
  }

  template <Table table>
  static void quantiles(const float* t, float* z, int n) {
    for (int i = 0; i < n; i += 4) {
      const auto row = [&](int j) { return vld1q_f32(row_of<table>(t[i + j])); };
      const float32x4x2_t even = vzipq_f32(row(0), row(2)), odd = vzipq_f32(row(1), row(3));
      const float32x4x2_t low = vzipq_f32(even.val[0], odd.val[0]);
      const float32x4x2_t high = vzipq_f32(even.val[1], odd.val[1]);
      const float32x4_t x = vld1q_f32(t + i);
      float32x4_t sum = vfmaq_f32(high.val[0], high.val[1], x);
      sum = vfmaq_f32(low.val[1], sum, x);
      vst1q_f32(z + i, vfmaq_f32(low.val[0], sum, x));
    }
  }

  template <Table table>
  static void quantiles(const double* t, double* z, int n) {
    for (int i = 0; i < n; ++i) z[i] = look_up<table>(t[i]);
  }
};

}  // namespace

const Path neon_path{"neon", kernels<Neon>};

}  // namespace fastnoise
#endif

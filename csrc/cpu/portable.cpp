// For any CPU: standard C++ alone.
#include "lanes.h"
#include "path.h"

namespace fastnoise {
namespace {

struct Portable : Lanes {
  static constexpr int kLanes = 1, kGroup = 2;

  static u32 count(u32 first) { return first; }
  static void store(const u32 (&x)[4], u32* out) { memcpy(out, x, sizeof x); }

  static u32 load_lanes(const u32* in) { return *in; }
  static void store_lanes(u32 x, int, u32* out) { *out = x; }

  static void swap_pairs(const u32* in, u32* out) {
    for (int i = 0; i < 16; ++i) out[i] = in[i ^ 1];
  }

  template <Table table, class Real>
  static void quantiles(const Real* t, Real* z, int n) {
    for (int i = 0; i < n; ++i) z[i] = look_up<table>(t[i]);
  }

  static void to_float16(const float* in, u16* out) {
    for (int i = 0; i < 16; ++i) {
      const float x = fabsf(in[i]);
      const u32 bits = bit_cast<u32>(x);
      u32 half = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
      // Near 0.5, floats are as far apart as float16's subnormals: the addition rounds for us.
      if (x < 0x1p-14f) half = bit_cast<u32>(x + 0.5f) - bit_cast<u32>(0.5f);
      if (!(x < 65520.0f)) half = x != x ? 0x7E00 : 0x7C00;
      out[i] = u16(half | (bit_cast<u32>(in[i]) >> 16 & 0x8000));
    }
  }

  static void from_float16(const u16* in, float* out) {
    for (int i = 0; i < 16; ++i) {
      const u32 bits = u32(in[i] & 0x8000) << 16 | u32(in[i] & 0x7FFF) << 13;
      const bool finite = (in[i] & 0x7C00) != 0x7C00;
      out[i] = finite ? bit_cast<float>(bits) * 0x1p112f : bit_cast<float>(bits | 0x7F800000);
    }
  }
};

}  // namespace

const Path portable_path{"portable", kernels<Portable>};

}  // namespace fastnoise

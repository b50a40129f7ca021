// Any view, per-element parameters and a key for each row. Small tensors too: it starts at once,
// with no table to copy.
#include "device.cuh"

namespace fastnoise {

FASTNOISE_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
FASTNOISE_INLINE double product(double a, double b) { return __dmul_rn(a, b); }

extern "C" __global__ void fastnoise_strided(const StridedParams p) {
  u32 rest = blockIdx.x * blockDim.x + threadIdx.x, along = 0;
  if (rest >= p.items) return;
  Steps at{};
  FASTNOISE_UNROLL
  for (int d = 0; d < kMaxDims; ++d) {
    if (d == p.view.ndim) break;
    const Divisor divisor = p.divisors[d];
    const u32 quotient = (__umulhi(rest, divisor.multiplier) + rest) >> divisor.shift;
    const u32 index = rest - quotient * divisor.value;
    rest = quotient;
    if (d == p.view.run) along = index;
    else advance(at, p.view.dims[d].steps, index);
  }

  const Key key = read_key(p.draw, at.key);
  const u64 start = key.offset + p.view.start + at.position, block = start / 4 + along;
  const u64 first = block * 4 - start;  // Along the run. Wraps below zero in the first block.
  if (i64(first) >= i64(p.run.size)) return;
  const Real* c = constants(p.draw, Real());
  Real z[4];
  block_values(round_keys(key.seed), key.stream, u32(block), u32(block >> 32), c, GlobalTable(), z);

  const Steps& step = p.run.steps;
  Stored* out = reinterpret_cast<Stored*>(p.view.address) + at.out + first * step.out;
  __builtin_assume(__isGlobal(out));
  const auto result = [&](int k, Real old) {
    Real scale = c[kScale], shift = op == kAdd ? old : c[kShift];
    if ((op == kNormal || op == kAdd) && p.view.scales) {
      const Real* scales = reinterpret_cast<const Real*>(p.view.scales);
      scale = product(scale, scales[at.scale + (first + k) * step.scale]);
    }
    if (op == kNormal && p.view.shifts) {
      shift = reinterpret_cast<const Real*>(p.view.shifts)[at.shift + (first + k) * step.shift];
    }
    return finish<op>(z[k], scale, shift, c);
  };
  if (step.out == 1 && i64(first) >= 0 && first + 4 <= p.run.size &&
      u64(out) % alignof(Elements<4>) == 0) {
    Elements<4> vector{};
    if (op == kAdd) vector = *reinterpret_cast<Elements<4>*>(out);
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) z[k] = result(k, vector.get(k));
    vector.set(z);
    *reinterpret_cast<Elements<4>*>(out) = vector;
    return;
  }
  FASTNOISE_UNROLL
  for (int k = 0; k < 4; ++k) {
    Stored* element = out + k * step.out;
    if (first + k < p.run.size) *element = narrow(result(k, op == kAdd ? widen(*element) : 0));
  }
}

}  // namespace fastnoise

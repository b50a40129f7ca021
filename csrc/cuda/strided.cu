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
  const RoundKeys keys = round_keys(key.seed);
  const Real* c = constants(p.draw, Real());
  const u64 start = key.offset + p.view.start + at.position;
  const Steps& step = p.run.steps;
  const i32 size = i32(p.run.size);
  Stored* const run = reinterpret_cast<Stored*>(p.view.address) + at.out;
  __builtin_assume(__isGlobal(run));
  const Real* const scales = reinterpret_cast<const Real*>(p.view.scales) + at.scale;
  const Real* const shifts = reinterpret_cast<const Real*>(p.view.shifts) + at.shift;
  const bool has_scales = Op::kScales && p.view.scales;
  const bool has_shifts = Op::kShifts && p.view.shifts;
  // Parameters that are constant along the run are read once.
  const Real scale = has_scales ? product(c[kScale], __ldg(scales)) : c[kScale];
  const Real shift = has_shifts ? __ldg(shifts) : c[kShift];

  // `first` is the block's first element along the run, and may be below 0.
#pragma unroll 1
  for (i32 first = 4 * along - start % 4; first < size; first += p.run_step) {
    const u64 block = (start + first) / 4;
    Real z[4];
    block_values(keys, key.stream, u32(block), u32(block >> 32), c, GlobalTable(), z);
    Stored* const out = run + first * step.out;
    const bool whole = first >= 0 && first + 4 <= size;
    if (whole && !(step.scale | step.shift)) {
      if (step.out == 1 && u64(out) % alignof(Elements<4>) == 0) {
        Elements<4> vector{};
        if (Op::kReadsOutput) vector = *reinterpret_cast<Elements<4>*>(out);
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) {
          z[k] = Op::finish(z[k], scale, Op::kReadsOutput ? vector.get(k) : shift, c);
        }
        vector.set(z);
        *reinterpret_cast<Elements<4>*>(out) = vector;
      } else {
        Real old[4];
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) old[k] = Op::kReadsOutput ? widen(out[k * step.out]) : shift;
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) out[k * step.out] = narrow(Op::finish(z[k], scale, old[k], c));
      }
      continue;
    }
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const u32 j = first + k;
      if (j >= u32(size)) continue;
      const Real a = has_scales ? product(c[kScale], __ldg(scales + j * step.scale)) : scale;
      const Real b = has_shifts ? __ldg(shifts + j * step.shift) : shift;
      Stored& element = out[k * step.out];
      element = narrow(Op::finish(z[k], a, Op::kReadsOutput ? widen(element) : b, c));
    }
  }
}

}  // namespace fastnoise

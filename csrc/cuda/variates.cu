// The kernel for ops/variate.h. It is launched as strided.cu's is.
#include "view.cuh"

namespace fastnoise {

template <Dtype type>
FASTNOISE_INLINE Real operand(u64 address, u64 index) {
  const Held<type> held = reinterpret_cast<const Held<type>*>(address)[index];
  if constexpr (type < kFloat32) return widen(held);
  else return Real(held);
}

FASTNOISE_INLINE Noise<Real> noise_at(const RoundKeys& keys, u64 stream, u64 position, u32 attempt) {
  Noise<Real> noise{};
  FASTNOISE_UNROLL
  for (u32 n = 0; n != Op::kBlocks; ++n) {
    u32 x[1][4];
    set_counter<Op>(x[0], position, n, stream, attempt);
    philox<Thread>(x, keys);
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) noise.words[n][k] = x[0][k];
    if (Op::kTable == kNormalTable) {
      const Real t = Op::normal_t<Real>(x[0][0], x[0][1]);
      noise.z[n] = quantile(t, GlobalTable()(t).at);
    }
  }
  return noise;
}

template <class O = Op>
FASTNOISE_INLINE auto sample(const RoundKeys& keys, u64 stream, u64 position, Real a, Real b,
                             const Real* c) {
  O::check(a, b, c);
  if constexpr (O::kSearches) {
    if (O::is_searched(a, b)) {
      auto search = O::start(noise_at(keys, stream, position, 0).words[0], a, b);
#pragma unroll 1
      for (Real k = 1; search.rest > 0 && k <= O::kSteps; ++k) O::step(search, k);
      return typename O::Law(a, b).result(search.count, c);
    }
  }
#pragma unroll 1
  for (u32 attempt = 0;; ++attempt) {
    const auto x = O::attempt(noise_at(keys, stream, position, attempt), a, b, c);
    if (x == x || attempt + 1 == O::kAttempts) return x;
  }
}

extern "C" __global__ void fastnoise_strided(const StridedParams p) {
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= p.items) return;
  Steps at{};
  const u32 along = locate(p, item, 1, at);
  const Key key = read_key(p.draw, at.key);
  const RoundKeys keys = round_keys(key.seed);
  const Real* const c = constants(p.draw, Real());
  const u64 start = key.offset + p.view.start + at.position;
  const Steps& step = p.run.steps;
  // No block is shared between neighbours, so neighbouring threads take neighbouring elements.
#pragma unroll 1
  for (u32 j = along; j < p.run.size; j += p.run_step / 4) {
    Real a = c[kScale], b = c[kShift];
    if (Op::kScales) a = operand<Op::scale_type(dtype)>(p.view.scales, at.scale + j * step.scale);
    if (Op::kShifts) b = operand<Op::shift_type(dtype)>(p.view.shifts, at.shift + j * step.shift);
    reinterpret_cast<Stored*>(p.view.address)[at.out + j * step.out] =
        narrow(sample(keys, key.stream, start + j, a, b, c));
  }
}

}  // namespace fastnoise

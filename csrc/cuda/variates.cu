// The kernel for ops/variate.h. It is launched as strided.cu's is.
#include "view.cuh"

namespace fastnoise {

// Input k of element j of a run, or 0 if the operation has no such input.
template <int k>
FASTNOISE_INLINE Real input(const StridedParams& p, const Steps& run, u32 j) {
  if (k >= Op::kInputs) return 0;
  constexpr Dtype type = Op::operand_type(dtype, k);
  const Held<type>* const all = reinterpret_cast<const Held<type>*>(p.view.operands[k]);
  const Held<type> held = all[run.operands[k] + j * p.run.steps.operands[k]];
  if constexpr (type < kFloat32) return widen(held);
  else return Real(held);
}

FASTNOISE_INLINE Noise<Real> noise_at(const RoundKeys& keys, u64 stream, u64 position,
                                      u32 attempt) {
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
FASTNOISE_INLINE auto sample(const RoundKeys& keys, u64 stream, u64 position, Real first,
                             Real second, const Real* c) {
  O::check(first, second, c);
  if constexpr (O::kSearches) {
    const auto law = O::law(first, second);
    if (law.is_searched()) {
      auto search = O::start(noise_at(keys, stream, position, 0).words[0], law);
#pragma unroll 1
      for (Real k = 1; search.rest > 0 && k <= O::kSteps; ++k) O::step(search, k);
      return law.result(search.count, c);
    }
  }
#pragma unroll 1
  for (u32 attempt = 0;; ++attempt) {
    const auto x = O::attempt(noise_at(keys, stream, position, attempt), first, second, c);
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
  const Real* const c = constants_of<Real>(p.draw, dtype).rounded;
  const u64 start = key.offset + p.view.start + at.position;
  // No block is shared between neighbours, so neighbouring threads take neighbouring elements.
#pragma unroll 1
  for (u32 j = along; j < p.run.size; j += p.run_step / 4) {
    const Real first = input<0>(p, at, j), second = input<1>(p, at, j);
    reinterpret_cast<Stored*>(p.view.address)[at.out + j * p.run.steps.out] =
        narrow(sample(keys, key.stream, start + j, first, second, c));
  }
}

}  // namespace fastnoise

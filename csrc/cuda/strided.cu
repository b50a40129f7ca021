// Views. launch.cpp chooses between the two kernels.
#include "shared_table.cuh"
#include "view.cuh"

namespace fastnoise {

FASTNOISE_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
FASTNOISE_INLINE double product(double a, double b) { return __dmul_rn(a, b); }

// An input may be the output, so it cannot go through the read-only cache.
FASTNOISE_INLINE Wide read(const Shift* shift) { return widen(Op::kInput ? *shift : __ldg(shift)); }

// Four elements of an input, which need not be aligned as the output is.
FASTNOISE_INLINE Vector<Shift, 4> gather(const Shift* first, u64 step) {
  using Four = Vector<Shift, 4>;
  if (step == 1 && u64(first) % alignof(Four) == 0) return *reinterpret_cast<const Four*>(first);
  return {{first[0], first[step], first[2 * step], first[3 * step]}};
}

// An element's shift, from its old value and what the job gives it.
FASTNOISE_INLINE Wide shift_from(Wide old, Wide given, Real scale) {
  if constexpr (Op::kReadsOutput && Op::kInput) return fused(scale, Real(given), Real(old));
  return Op::kReadsOutput ? old : given;
}

// Any view, per-element parameters and a key for each row. Small tensors too: it starts at once,
// with no table to copy.
extern "C" __global__ void fastnoise_strided(const StridedParams p) {
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= p.items) return;
  Steps at{};
  const u32 along = locate(p, item, 1, at);
  const Key key = read_key(p.draw, at.key);
  const RoundKeys keys = round_keys(key.seed);
  const Constants c(p.draw);
  const u64 start = key.offset + p.view.start + at.position;
  const Steps& step = p.run.steps;
  const i32 size = i32(p.run.size);
  Stored* const run = reinterpret_cast<Stored*>(p.view.address) + at.out;
  __builtin_assume(__isGlobal(run));
  const Real* const scales = reinterpret_cast<const Real*>(p.view.scales) + at.scale;
  const Shift* const shifts = reinterpret_cast<const Shift*>(p.view.shifts) + at.shift;
  if (Op::kInput) __builtin_assume(__isGlobal(shifts));
  const bool has_scales = Op::kScales && p.view.scales;
  const bool has_shifts = Op::kInput || (Op::kShifts && p.view.shifts);
  // Parameters that are constant along the run are read once.
  const Real scale = has_scales ? product(c.scale(), __ldg(scales)) : c.scale();
  const Wide shift = has_shifts && !Op::kInput ? read(shifts) : c.shift();

  // `first` is the block's first element along the run, and may be below 0.
#pragma unroll 1
  for (i32 first = 4 * along - start % 4; first < size; first += p.run_step) {
    const u64 block = (start + first) / 4;
    Value z[4];
    block_values(keys, key.stream, block, c, GlobalTable(), z);
    Stored* const out = run + first * step.out;
    const bool whole = first >= 0 && first + 4 <= size;
    if (whole && !(step.scale | (Op::kInput ? 0 : step.shift))) {
      Vector<Shift, 4> input;
      if (Op::kInput) input = gather(shifts + first * step.shift, step.shift);
      const auto given = [&](int k) { return Op::kInput ? widen(input.at[k]) : shift; };
      if (step.out == 1 && u64(out) % alignof(Elements<4>) == 0) {
        Elements<4>& vector = *reinterpret_cast<Elements<4>*>(out);
        const Elements<4> old = Op::kReadsOutput ? vector : Elements<4>();
        const auto shift_of = [&](int k) { return shift_from(old.get(k), given(k), scale); };
        vector = finished<4>(z, scale, shift_of, c);
      } else {
        Wide old[4];
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) {
          old[k] = shift_from(Op::kReadsOutput ? widen(out[k * step.out]) : 0, given(k), scale);
        }
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) {
          out[k * step.out] = narrow(Op::finish(z[k], scale, old[k], c.all));
        }
      }
      continue;
    }
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const u32 j = first + k;
      if (j >= u32(size)) continue;
      const Real a = has_scales ? product(c.scale(), __ldg(scales + j * step.scale)) : scale;
      const Wide b = has_shifts ? read(shifts + j * step.shift) : shift;
      Stored& element = out[k * step.out];
      const Wide old = Op::kReadsOutput ? widen(element) : 0;
      element = narrow(Op::finish(z[k], a, shift_from(old, b, a), c.all));
    }
  }
}

// Calls `body` for those of a block's four elements that are in the run, which is most often all.
template <class Body>
FASTNOISE_INLINE void each_inside(i32 first, i32 size, Body body) {
  if (first >= 0 && first + 4 <= size) {
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) body(k);
  } else {
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (u32(first + k) < u32(size)) body(k);
    }
  }
}

// Views such as channels_last, whose neighbours in memory lie in different runs. A thread computes
// a block of each of a few runs, and stores them crosswise.
extern "C" __global__ void __launch_bounds__(kThreads, FASTNOISE_RESIDENT)
    fastnoise_transposing(const StridedParams p) {
  if (Op::kInput) return;  // It takes no shifts.
  constexpr int kColumns = columns(sizeof(Stored));
  using Across = Elements<kColumns>;
  const SharedTable rows;
  const Key key = read_key(p.draw, 0);
  const RoundKeys keys = lasting_keys(key.seed);
  const Constants c(p.draw);
  const i32 size = i32(p.run.size);
  const u64 pitch = p.run.steps.out / kColumns, apart = p.view.dims[0].steps.position / 4;
  const u32 threads = gridDim.x * kThreads;
  for (u32 item = blockIdx.x * kThreads + threadIdx.x; item < p.items; item += threads) {
    Steps at{};
    const u32 along = locate(p, item, kColumns, at);
    const u64 start = key.offset + p.view.start + at.position;
    i32 first = 4 * along - start % 4;
    u64 block = start / 4 + along;
    Across* out = reinterpret_cast<Across*>(p.view.address) + at.out / kColumns + first * pitch;
    __builtin_assume(__isGlobal(out));
#pragma unroll 1
    for (; first < size; first += p.run_step, block += p.run_step / 4, out += p.run_step * pitch) {
      Across old[4];
      if (Op::kReadsOutput) each_inside(first, size, [&](int k) { old[k] = out[k * pitch]; });
      Value z[4][kColumns];
      FASTNOISE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        Value down[4];
        block_values(keys, key.stream, block + column * apart, c, rows, down);
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) z[k][column] = down[k];
      }
      Across result[4];
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) result[k] = finished(z[k], old[k], c);
      each_inside(first, size, [&](int k) { out[k * pitch] = result[k]; });
    }
  }
}

}  // namespace fastnoise

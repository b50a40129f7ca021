// Views. launch.cpp chooses between the two kernels.
#include "sums.cuh"
#include "view.cuh"

namespace fastnoise {

FASTNOISE_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
FASTNOISE_INLINE double product(double a, double b) { return __dmul_rn(a, b); }

// Four elements of an input, which need not be aligned as the output is. An input may be the
// output, so it cannot go through the read-only cache as a normal draw's operands do.
FASTNOISE_INLINE Vector<Input, 4> gather(const Input* first, u64 step) {
  using Four = Vector<Input, 4>;
  if (step == 1 && u64(first) % alignof(Four) == 0) return *reinterpret_cast<const Four*>(first);
  return {{first[0], first[step], first[2 * step], first[3 * step]}};
}

// Any view, with operands and a key for each row. Small tensors too: it starts at once, with no
// table to copy. Only a sum has enough work to repay that.
extern "C" __global__ void
#if FASTNOISE_SUMS
    __launch_bounds__(kThreads, FASTNOISE_RESIDENT)
#endif
    fastnoise_strided(const StridedParams p) {
  const Either<Op::kSums, SharedTable, GlobalTable>::Type rows{};
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= p.items) return;
  Steps at{};
  const u32 along = locate(p, item, 1, at);
  const Key key = read_key(p.draw, at.key);
  const Draw& draw = with_stored_scale<Op, Real>(p.draw);
  const Constants<Real> c = constants_of<Real>(draw, dtype);
  const u64 start = key.offset + p.view.start + at.position;
  const Steps& step = p.run.steps;
  const i32 size = i32(p.run.size);
  Stored* const run = reinterpret_cast<Stored*>(p.view.address) + at.out;
  __builtin_assume(__isGlobal(run));
  const Input* const inputs = reinterpret_cast<const Input*>(p.view.operands[0]) + at.operands[0];
  if (Op::kInputs) __builtin_assume(__isGlobal(inputs));

  // A normal draw's operands. If they are constant along the run, they are read once.
  const Real* const scales = reinterpret_cast<const Real*>(p.view.operands[0]) + at.operands[0];
  const Real* const shifts = reinterpret_cast<const Real*>(p.view.operands[1]) + at.operands[1];
  const bool has_scales = Op::kIsNormal && p.view.operands[0];
  const bool has_shifts = Op::kIsNormal && !Op::kReadsOutput && p.view.operands[1];
  const bool varies_along_run = Op::kIsNormal && (step.operands[0] | step.operands[1]);
  const Real common_scale = c.rounded[Normal::kScale];
  const Real scale = has_scales ? product(common_scale, __ldg(scales)) : common_scale;
  const Real shift = has_shifts ? __ldg(shifts) : c.rounded[Normal::kShift];

  // `first` is a block's first element along the run, and may be below 0. `z` has its values.
  const auto write = [&](i32 first, const auto* z) {
    Stored* const out = run + first * step.out;
    const bool is_inside = first >= 0 && first + 4 <= size;
    if (is_inside && !varies_along_run) {
      Vector<Input, 4> input;
      if (Op::kInputs) input = gather(inputs + first * step.operands[0], step.operands[0]);
      const auto arguments = [&](int k, Wide old) {
        return Arguments{scale, shift, Op::kInputs ? widen(input.at[k]) : 0, old};
      };
      if (step.out == 1 && u64(out) % alignof(Elements<4>) == 0) {
        Elements<4>& vector = *reinterpret_cast<Elements<4>*>(out);
        const Elements<4> old = Op::kReadsOutput ? vector : Elements<4>();
        vector = finished<4>(z, c, [&](int k) { return arguments(k, old.get(k)); });
      } else {
        Wide old[4];
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) old[k] = Op::kReadsOutput ? widen(out[k * step.out]) : 0;
        FASTNOISE_UNROLL
        for (int k = 0; k < 4; ++k) {
          out[k * step.out] = narrow(finish(z[k], c, arguments(k, old[k])));
        }
      }
      return;
    }
    FASTNOISE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const u32 j = first + k;
      if (j >= u32(size)) continue;
      Stored& element = out[k * step.out];
      Arguments own{scale, shift, 0, 0};
      if (has_scales) own.scale = product(common_scale, __ldg(scales + j * step.operands[0]));
      if (has_shifts) own.shift = __ldg(shifts + j * step.operands[1]);
      if (Op::kInputs) own.input = widen(inputs[j * step.operands[0]]);
      if (Op::kReadsOutput) own.old = widen(element);
      element = narrow(finish(z[k], c, own));
    }
  };

#if FASTNOISE_SUMS
#pragma unroll 1
  for (i32 first = 4 * along - start % 4; first < size;) {
    const u64 block = (start + first) / 4;
    Summed sums[kBlocksAtOnce][4] = {};
    sum_values(draw, key, block, p.run_step / 4, rows, sums);
    FASTNOISE_UNROLL
    for (int n = 0; n < kBlocksAtOnce; ++n, first += p.run_step) {
      if ((start + first) >> 34 != block >> 32) break;  // The counter carried, so start afresh.
      write(first, sums[n]);
    }
  }
#else
  const RoundKeys keys = round_keys(key.seed);
#pragma unroll 1
  for (i32 first = 4 * along - start % 4; first < size; first += p.run_step) {
    Value z[4];
    block_values(keys, key.stream, (start + first) / 4, c, rows, z);
    write(first, z);
  }
#endif
}

#if !FASTNOISE_SUMS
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
  if (Op::kInputs) return;  // It reads no operands.
  constexpr int kColumns = columns(sizeof(Stored));
  using Across = Elements<kColumns>;
  const SharedTable rows;
  const Key key = read_key(p.draw, 0);
  const RoundKeys keys = lasting_keys(key.seed);
  const Constants<Real> c = constants_of<Real>(p.draw, dtype);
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
      for (int k = 0; k < 4; ++k) result[k] = finished_with(z[k], c, old[k]);
      each_inside(first, size, [&](int k) { out[k * pitch] = result[k]; });
    }
  }
}
#endif

}  // namespace fastnoise

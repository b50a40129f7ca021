// The CPU kernels, compiled once for each instruction set.
//
// They work in stages over buffers that stay in the first cache. Most stages are plain loops over
// an operation, which the compiler vectorises. An `Isa` supplies those that it cannot:
//   Word, multiply, mix     lanes for philox(); kLanes of them, kGroup vectors at a time
//   splat, count, store     make counters, and write blocks in order
//   load_lanes, store_lanes    read any counters' word 0, and write word k of their blocks
//   quantiles<table>(t, z, n)    the tables; n is a multiple of 16
//   swap_pairs, to_float16, from_float16    16 values at a time
//   kWholeBatch, batch      optionally, words to floats in one step: see avx2.cpp
//   kWholeWideBatch, wide_batch    optionally, in place of double's: see x86.h
#pragma once

#include <type_traits>
#include <utility>

#include "../ops/all.h"
#include "cpu.h"

#if FASTNOISE_X86 && !defined(__GNUC__)
#include <xmmintrin.h>
#endif

// Before a loop whose output is either apart from its input, or the very same elements.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"  // Some of those loops are better left scalar.
#define FASTNOISE_ELEMENTWISE \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(4) interleave_count(1)")
#elif defined(__GNUC__)
#define FASTNOISE_ELEMENTWISE _Pragma("GCC ivdep")
#else
#define FASTNOISE_ELEMENTWISE __pragma(loop(ivdep))
#endif

// Before a loop that clang would slow down, with gathers and scatters or by unrolling it.
#if defined(__clang__)
#define FASTNOISE_IN_ORDER _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define FASTNOISE_IN_ORDER
#endif

// For what is large and the same in every kernel, whose copies would slow the build.
#if defined(__clang__)
#define FASTNOISE_ONCE __attribute__((noinline))
#elif defined(__GNUC__)
#define FASTNOISE_ONCE __attribute__((noinline, noclone))
#else
#define FASTNOISE_ONCE __declspec(noinline)
#endif

namespace fastnoise {
namespace {

constexpr int kBatch = 512;  // Positions that go through the stages together.
constexpr int kSlack = 160;  // Stages work in whole vectors, and may run this far past the end.

FASTNOISE_INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }

// A tensor over a byte buffer need not be aligned even to its elements.
template <class T>
FASTNOISE_INLINE T load(u64 address, u64 index) {
  T value;
  memcpy(&value, reinterpret_cast<const char*>(address) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
FASTNOISE_INLINE void store(u64 address, u64 index, T value) {
  memcpy(reinterpret_cast<char*>(address) + index * sizeof value, &value, sizeof value);
}

// Between a buffer and n elements that are `stride` apart.
template <class T>
FASTNOISE_ONCE void gather(T* __restrict buffer, u64 address, u64 stride, int n) {
  if (stride == 0) {
    const T value = load<T>(address, 0);
    for (int i = 0; i < n; ++i) buffer[i] = value;
    return;
  }
  FASTNOISE_IN_ORDER
  for (; n >= 4; n -= 4, address += 4 * stride * sizeof(T)) {
    for (u64 j = 0; j < 4; ++j) *buffer++ = load<T>(address, j * stride);
  }
  for (u64 j = 0; j < u64(n & 3); ++j) buffer[j] = load<T>(address, j * stride);
}

template <class T>
FASTNOISE_ONCE void scatter(const T* __restrict buffer, u64 address, u64 stride, int n) {
  FASTNOISE_IN_ORDER
  for (; n >= 4; n -= 4, address += 4 * stride * sizeof(T)) {
    for (u64 j = 0; j < 4; ++j) store(address, j * stride, *buffer++);
  }
  for (u64 j = 0; j < u64(n & 3); ++j) store(address, j * stride, buffer[j]);
}

// Where those elements lie side by side.
template <class T>
FASTNOISE_INLINE u64 contiguous(T* buffer, u64 address, u64 stride, int n) {
  if (stride == 1) return address;
  gather(buffer, address, stride, n);
  return reinterpret_cast<u64>(buffer);
}

FASTNOISE_INLINE void prefetch(u64 address, u64 bytes) {
  FASTNOISE_IN_ORDER
  for (u64 line = 0; line < bytes; line += 64) {
    [[maybe_unused]] const char* const at = reinterpret_cast<const char*>(address + line);
#if defined(__GNUC__)
    __builtin_prefetch(at);
#elif FASTNOISE_X86
    _mm_prefetch(at, _MM_HINT_T0);
#endif
  }
}

// A tile's, with an instruction for each line: in a loop they hold a Zen 4 up for twice as long.
template <class T>
FASTNOISE_INLINE void prefetch_row(u64 address) {
  FASTNOISE_UNROLL
  for (u64 line = 0; line < kTileWidth * sizeof(T); line += 64) prefetch(address + line, 1);
}

template <class Isa>
FASTNOISE_INLINE void counters(typename Isa::Word (&x)[4], u32 low, u32 high, u64 stream) {
  x[0] = Isa::count(low);
  x[1] = Isa::splat(high);
  x[2] = Isa::splat(u32(stream));
  x[3] = Isa::splat(u32(stream >> 32));
}

// In a loop. clang would otherwise splat every key beforehand, and keep most of them on the stack.
FASTNOISE_INLINE const RoundKeys& afresh(const RoundKeys& keys) {
  const RoundKeys* address = &keys;
#if defined(__clang__) && FASTNOISE_X86
  __asm__ volatile("" : "+r"(address));
#endif
  return *address;
}

// Memory that is needed soon, unless `address` is 0: so many bytes of it for each word.
struct Soon {
  u64 address, bytes;
};

// At least `count` blocks, from counter (low, high, stream) on. Philox needs no memory, so the
// draw's output and input are fetched meanwhile.
template <class Isa>
FASTNOISE_ONCE void blocks(const RoundKeys& keys, u32 low, u32 high, u64 stream, int count,
                           u32* __restrict out, const Soon& output, const Soon& input) {
  constexpr int kStep = Isa::kGroup * Isa::kLanes;
  for (int b = 0; b < count; b += kStep) {
    const auto fetch = [&](Soon soon) {
      if (soon.address) prefetch(soon.address + 4 * soon.bytes * u64(b), 4 * soon.bytes * kStep);
    };
    fetch(output), fetch(input);
    typename Isa::Word x[Isa::kGroup][4];
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) {
      counters<Isa>(x[g], low + u32(b + g * Isa::kLanes), high, stream);
    }
    const RoundKeys& later = afresh(keys);  // Part of the first rounds is the same each time.
    FASTNOISE_UNROLL
    for (int r = 0; r < 10; ++r) philox_round<Isa>(x, (r < 3 ? keys : later).k[r]);
    FASTNOISE_UNROLL
    for (int g = 0; g < Isa::kGroup; ++g) Isa::store(x[g], out + 4 * (b + g * Isa::kLanes));
  }
}

template <class Isa, class Op>
FASTNOISE_INLINE void from_sixteen(const u32* w, const float* constants, float* __restrict out) {
  alignas(64) u32 neighbours[16];
  Isa::swap_pairs(w, neighbours);
  for (int j = 0; j < 16; ++j) out[j] = Op::from_words(w[j], neighbours[j], constants);
}

FASTNOISE_ONCE void set_round_keys(RoundKeys& keys, u64 seed) { keys = round_keys(seed); }

template <class Isa, class = void>
constexpr bool kWholeBatch = false;
template <class Isa>
constexpr bool kWholeBatch<Isa, std::enable_if_t<Isa::kWholeBatch>> = true;
template <class Isa, class = void>
constexpr bool kWholeWideBatch = false;
template <class Isa>
constexpr bool kWholeWideBatch<Isa, std::enable_if_t<Isa::kWholeWideBatch>> = true;

template <class Isa, class Op, Dtype dtype>
class Writer {
  using Real = typename TypesOf<Op, dtype>::Real;
  using Stored = typename TypesOf<Op, dtype>::Stored;
  using Shift = typename TypesOf<Op, dtype>::Shift;
  using Value = std::conditional_t<Op::kWords == 0, Real,
                                   std::conditional_t<Op::kWords == 1, u32, Stored>>;

 public:
  explicit Writer(const Draw& draw) : draw_(draw) {
    memcpy(c_, constants(draw, Real()), sizeof c_);
    use(draw.keys ? load<Key>(draw.keys, 0) : draw.key);
  }

  // `width` runs that lie side by side in memory. They go through a buffer, because their elements
  // are often a power of two apart, and would then evict each other from the cache.
  void tile(const Pieces& pieces, Steps at, u64 width, u64 count) {
    if constexpr ((Op::kInput && Op::kWords == 1) || Op::kScales) {
      const Steps &across = pieces.across.steps, &along = pieces.run.steps;
      if (Op::kInput ? across.shift == 1
                     : (across.scale | across.shift) == 1 && (along.scale | along.shift) > 1) {
        return values_across(pieces, at, width, count);
      }
    }
    alignas(64) Stored buffer[kTileLength][kTileWidth];
    View view = pieces.view;
    Steps step = pieces.run.steps;
    char* const out = reinterpret_cast<char*>(view.address) + at.out * sizeof(Stored);
    const u64 pitch = step.out * sizeof(Stored), bytes = width * sizeof(Stored);
    const auto copy = [&](void* to, u64 to_pitch, const void* from, u64 from_pitch) {
      const auto rows = [&](size_t size) {
        for (u64 i = 0; i < count; ++i) {
          memcpy(static_cast<char*>(to) + i * to_pitch,
                 static_cast<const char*>(from) + i * from_pitch, size);
        }
      };
      if (width < kTileWidth) rows(bytes);
      else rows(sizeof *buffer);  // Inlined.
    };
    if (Op::kReadsOutput) copy(buffer, sizeof *buffer, out, pitch);
    view.address = reinterpret_cast<u64>(buffer);
    at.out = 0;
    step.out = kTileWidth;
    for (u64 j = 0; j < width; ++j, advance(at, pieces.across.steps, 1)) {
      run(view, at, step, count, 0);
    }
    copy(out, pitch, buffer, sizeof *buffer);
  }

  // `count` elements at consecutive positions. `at` locates the first, and `step` the next.
  // `read_ahead` is as in Pieces.
  void run(const View& view, Steps at, const Steps& step, u64 count, u64 read_ahead) {
    if (at.key != key_index_) use(load<Key>(draw_.keys, key_index_ = at.key));
    while (count) {
      const u64 position = key_.offset + view.start + at.position;
      u64 n = read_ahead ? 0 : write_directly(position, count, view, at, step);
      if (!n) {
        if (position - first_ >= held_) {
          const u64 out = view.address + at.out * sizeof(Stored);
          const u64 in = view.shifts + at.shift * sizeof(Shift);
          generate(position, read_ahead ? read_ahead - at.position : count,
                   step.out == 1 && count >= kBatch ? out : 0,
                   step.shift == 1 && count >= kBatch ? in : 0);
        }
        n = least(count, first_ + held_ - position);
        write(z_ + (position - first_), int(n), view, at, step);
      }
      advance(at, step, n);
      count -= n;
    }
  }

  // Up to `rows` short runs, `down` apart, of which it returns how many it wrote. If many are in z_
  // already it goes down their columns, since starting a line costs as much as several elements.
  u64 short_runs(const Pieces& pieces, Steps at, const Steps& down, u64 rows) {
    const u64 width = pieces.run.size;
    const u64 skip = key_.offset + pieces.view.start + at.position - first_;
    if (rows < 2 * width || down.key || at.key != key_index_ || skip >= held_ ||
        held_ - skip < 2 * width * down.position || down.position < width) {
      run(pieces.view, at, pieces.run.steps, width, pieces.read_ahead);
      return 1;
    }
    rows = least(rows, (held_ - skip - width) / down.position + 1);
    alignas(64) Value column[kBatch];
    for (u64 j = 0; j < width; ++j, advance(at, pieces.run.steps, 1)) {
      gather(column, reinterpret_cast<u64>(z_ + skip + j), down.position, int(rows));
      write(column, int(rows), pieces.view, at, down);
    }
    return rows;
  }

 private:
  // A tile whose input or parameters also lie across the runs. Only the values are turned.
  void values_across(const Pieces& pieces, Steps at, u64 width, u64 count) {
    alignas(64) Value turned[kTileLength][kTileWidth];
    const Steps along = pieces.run.steps, across = pieces.across.steps;
    const u64 out = pieces.view.address + at.out * sizeof(Stored);
    const u64 in = pieces.view.shifts + at.shift * sizeof(Shift);
    const u64 out_pitch = along.out * sizeof(Stored), in_pitch = along.shift * sizeof(Shift);
    for (u64 j = 0, fetched = 0; j < width; ++j) {
      for (; fetched * width < (j + 1) * count; ++fetched) {
        if (Op::kInput) prefetch_row<Shift>(in + fetched * in_pitch);
        prefetch_row<Stored>(out + fetched * out_pitch);
      }
      Steps column = at;
      advance(column, across, j);
      if (column.key != key_index_) use(load<Key>(draw_.keys, key_index_ = column.key));
      for (u64 i = 0; i < count;) {
        const u64 position = key_.offset + pieces.view.start + column.position + i;
        generate(position, count - i, 0, 0);
        const u64 skip = position - first_;
        scatter(z_ + skip, reinterpret_cast<u64>(&turned[i][j]), kTileWidth, int(held_ - skip));
        i += held_ - skip;
      }
    }
    if constexpr (Op::kInput && !Op::kReadsOutput && dtype != kFloat16) {  // With no set-up.
      const Real scale = c_[kScale];
      FASTNOISE_IN_ORDER
      for (u64 i = 0; width == kTileWidth && i < count; ++i) {
        const auto input = [row = in + i * in_pitch](u64 j) { return load<Shift>(row, j); };
        write_each(turned[i], kTileWidth, out + i * out_pitch, [=](u64) { return scale; }, input);
      }
      if (width == kTileWidth) return;
    }
    for (u64 i = 0; i < count; ++i, advance(at, along, 1)) {
      write_contiguous(turned[i], int(width), out + i * out_pitch, pieces.view, at, across);
    }
  }

  void use(const Key& key) {
    key_ = key;
    key_.stream ^= Op::kSalt;
    set_round_keys(keys_, key.seed);
    held_ = 0;
  }

  // A batch starts with a block, and ends where counter word 0 wraps, so word 1 is constant in it.
  static u64 batch_length(u64 first, u64 wanted, u64 most = kBatch) {
    return least(least(wanted, most), (1ull << 34) - first % (1ull << 34));
  }

  // `which` is 0 for w, 1 for v and 2 for h.
  void words(u64 block, int which, int n, u32* to, u64 soon, u64 input = 0) const {
    const u32 high = counter_high<Op>(block, which == 1) | (which == 2 ? kThirdWord : 0);
    // Where w and v are always made, each fetches half of the output.
    constexpr u64 bytes = Op::kWords == 0 && sizeof(Real) == 8 ? 4 : sizeof(Stored);
    blocks<Isa>(keys_, u32(block), high, key_.stream, n / 4, to, {soon, bytes},
                {Op::kInput ? input : 0, sizeof(Shift)});
  }

  // Writes a batch without going through z_ if it can, and returns how many elements that was.
  u64 write_directly(u64 position, u64 count, const View& view, const Steps& at,
                     const Steps& step) {
    if (position % 4 || step.out != 1 || view.scales || view.shifts) return 0;
    [[maybe_unused]] const u64 block = position / 4, out = view.address + at.out * sizeof(Stored);
    if constexpr (kWholeBatch<Isa> && sizeof(Real) == 4 && std::is_base_of_v<Normal, Op>) {
      const u64 n = batch_length(position, count);
      if (n % 16) return 0;
      alignas(64) u32 w[kBatch + kSlack];
      words(block, 0, int(n), w, 0);
      Isa::template batch<Op, dtype, true>(w, int(n), c_, out);
      return n;
    } else if constexpr (kWholeWideBatch<Isa> && sizeof(Real) == 8 &&
                         std::is_base_of_v<Normal, Op>) {
      const u64 n = batch_length(position, count, count) / 4 * 4;
      Isa::template wide_batch<Isa, Op, true>(keys_, block, key_.stream, n, c_, out);
      return n;
    }
    return 0;
  }

  // Fills z_ with the unscaled values of up to `wanted` positions. `out` is 0, or where a whole
  // batch of them will go, and `in` likewise where their input lies.
  void generate(u64 position, u64 wanted, u64 out, u64 in) {
    const u64 block = position / 4;
    first_ = block * 4;
    held_ = batch_length(first_, position % 4 + wanted);
    const int n = int(held_ + 15) & ~15;
    if constexpr (Op::kWords == 1) {
      words(block, 0, n, z_, out, in);
    } else if constexpr (Op::kWords != 0) {
      from_several_words(block, n, out);
    } else if constexpr (sizeof(Real) == 8 && Op::kTable != kNoTable && kWholeWideBatch<Isa>) {
      Isa::template wide_batch<Isa, Op, false>(keys_, block, key_.stream, u64(n), c_,
                                               reinterpret_cast<u64>(z_));
    } else {
      in_stages(block, n, out, in);
    }
  }

  // Of three words, the last one that a range uses is made only for the batches that need it.
  void from_several_words(u64 block, int n, u64 out) {
    alignas(64) u32 w[kBatch + kSlack], v[kBatch + kSlack];
    const u64 c[] = {draw_.integers[0], draw_.integers[1]};
    u32 needed = 0;
    words(block, 0, n, w, out);
    if constexpr (Op::kWords == 2) {
      words(block, 1, n, v, 0);
      for (int i = 0; i < n; ++i) z_[i] = Op::from_words(w[i], v[i], 0, c);
    } else if (sizeof(Stored) == 8 && Op::is_wide(c)) {
      words(block, 1, n, v, 0);
      needed = c[Op::kLast] >> 56 && c[Op::kLast] & (c[Op::kLast] + 1);  // All but certainly.
      if (!needed) {
        for (int i = 0; i < n; ++i) needed |= Op::wide_needs_h(w[i], v[i], c);
      }
      if (needed) {
        alignas(64) u32 h[kBatch + kSlack];
        words(block, 2, n, h, 0);
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::wide(w[i], v[i], h[i], c));
      } else {
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::wide(w[i], v[i], 0, c));
      }
    } else {
      for (int i = 0; i < n; ++i) needed |= Op::narrow_needs_v(w[i], c);
      if (needed) {
        words(block, 1, n, v, 0);
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::narrow(w[i], v[i], c));
      } else {
        for (int i = 0; i < n; ++i) z_[i] = Value(Op::narrow(w[i], 0, c));
      }
    }
  }

  void in_stages(u64 block, int n, u64 out, u64 in) {
    alignas(64) u32 w[kBatch + kSlack];
    alignas(64) Real t[kBatch];
    Real* const first = Op::kTable != kNoTable ? t : z_;
    words(block, 0, n, w, out, in);
    if constexpr (sizeof(Real) == 4 && Op::kTable != kNoTable && kWholeBatch<Isa>) {
      Isa::template batch<Op, kFloat32, false>(w, n, c_, reinterpret_cast<u64>(z_));
    } else if constexpr (sizeof(Real) == 4) {
      FASTNOISE_IN_ORDER
      for (int i = 0; i < n; i += 16) from_sixteen<Isa, Op>(w + i, c_, first + i);
      if constexpr (Op::kTable != kNoTable) Isa::template quantiles<Op::kTable>(t, z_, n);
    } else {
      alignas(64) u32 v[kBatch + kSlack];
      words(block, 1, n, v, out ? out + 4 * kBatch : 0);
      for (int i = 0; i < n; ++i) first[i] = Op::from_words(w[i], v[i], c_);
      if constexpr (Op::kTable != kNoTable) Isa::template quantiles<Op::kTable>(t, z_, n);
    }
  }

  // What is strided goes through a buffer, so that the arithmetic is in vectors and never branches.
  void write(const Value* __restrict z, int n, const View& view, const Steps& at,
             const Steps& step) {
    alignas(64) Stored results[kBatch];
    const u64 address = view.address + at.out * sizeof(Stored);
    if constexpr (Op::kScales && sizeof(Stored) > 2) {  // One fma is not worth the buffer.
      const bool plain = !view.scales && !view.shifts;
      if (plain && step.out != 1) return write_apart(z, n, address, step.out);
    }
    const u64 out = step.out == 1 ? address : reinterpret_cast<u64>(results);
    if (Op::kReadsOutput && step.out != 1) gather(results, address, step.out, n);
    write_contiguous(z, n, out, view, at, step);
    if (step.out != 1) scatter(results, address, step.out, n);
  }

  void write_apart(const Value* __restrict z, int n, u64 out, u64 stride) {
    const Real scale = c_[kScale], shift = c_[kShift];
#if defined(__clang__)
#pragma clang loop vectorize(disable) unroll_count(4)
#endif
    for (u64 i = 0; i < u64(n); ++i) {
      const Real base = Op::kReadsOutput ? load<Real>(out, i * stride) : shift;
      store(out, i * stride, Op::finish(z[i], scale, base, c_));
    }
  }

  void write_contiguous(const Value* __restrict z, int n, u64 out, const View& view,
                        const Steps& at, const Steps& step) {
    const auto same = [](auto value) { return [value](u64) { return value; }; };
    const auto each = [](u64 first) { return [first](u64 i) { return load<Shift>(first, i); }; };
    const auto with_shifts = [&](auto scale, [[maybe_unused]] auto shift) {
      if constexpr (Op::kReadsOutput) {
        write_each(z, n, out, scale, [out](u64 i) { return load<Stored>(out, i); });
      } else {
        write_each(z, n, out, scale, shift);
      }
    };
    const u64 shifts = view.shifts ? view.shifts + at.shift * sizeof(Shift)
                                   : reinterpret_cast<u64>(c_ + kShift);
    [[maybe_unused]] alignas(64) Shift shift_buffer[kBatch];
    Real scale = c_[kScale];
    if constexpr (Op::kScales) {
      const Real one = 1;
      const u64 scales = view.scales ? view.scales + at.scale * sizeof(Real)
                                     : reinterpret_cast<u64>(&one);
      if (step.scale || step.shift) {
        alignas(64) Real scale_buffer[kBatch];
        const auto factor = each(contiguous(scale_buffer, scales, step.scale, n));
        return with_shifts([=](u64 i) { return scale * factor(i); },
                           each(Op::kShifts ? contiguous(shift_buffer, shifts, step.shift, n) : 0));
      }
      scale *= load<Real>(scales, 0);
    }
    if constexpr (Op::kInput && Op::kReadsOutput) {
      alignas(64) float sums[kBatch], old[kBatch];
      const u64 input = contiguous(shift_buffer, shifts, step.shift, n);
      widen<Shift>(input, n, sums), widen<Stored>(out, n, old);
      for (int i = 0; i < n; ++i) sums[i] = fused(scale, sums[i], old[i]);
      write_each(z, n, out, same(scale), [&sums](u64 i) { return sums[i]; });
    } else if constexpr (Op::kInput) {
      with_shifts(same(scale), each(contiguous(shift_buffer, shifts, step.shift, n)));
    } else {
      with_shifts(same(scale), same(Op::kShifts ? load<Real>(shifts, 0) : c_[kShift]));
    }
  }

  // From floats, or from 16-bit ones of the output's dtype.
  template <class T>
  static void widen(u64 address, int n, float* __restrict to) {
    if constexpr (sizeof(T) == 4) {
      for (int i = 0; i < n; ++i) to[i] = load<T>(address, i);
    } else if constexpr (dtype == kBfloat16) {
      for (int i = 0; i < n; ++i) to[i] = from_bfloat16(load<T>(address, i));
    } else {
      alignas(64) u16 half[kBatch];
      memset(half + ((n - 1) & ~15), 0, 16 * sizeof *half);
      for (int i = 0; i < n; ++i) half[i] = load<T>(address, i);
      for (int i = 0; i < n; i += 16) Isa::from_float16(half + i, to + i);
    }
  }

  // `shift` gives each element's as it lies in memory, so a 16-bit one has the output's dtype.
  template <class ScaleAt, class ShiftAt>
  void write_each(const Value* __restrict z, int n, u64 out, ScaleAt scale, ShiftAt shift) {
    constexpr bool kHalves = sizeof shift(0) == 2;
    typename TypesOf<Op, dtype>::Constant c[kHighest + 1];  // A copy that `out` cannot alias.
    if constexpr (Op::kWords != 0) memcpy(c, draw_.integers, sizeof draw_.integers);
    else memcpy(c, c_, sizeof c);
    if constexpr (dtype == kFloat16) {
      alignas(64) u16 half[kBatch];
      alignas(64) float y[kBatch];
      const int last = (n - 1) & ~15;
      if constexpr (kHalves) {
        memset(half + last, 0, 16 * sizeof *half);
        for (int i = 0; i < n; ++i) half[i] = shift(i);
        for (int i = 0; i < n; i += 16) Isa::from_float16(half + i, y + i);
        for (int i = 0; i < n; ++i) y[i] = Op::finish(z[i], scale(i), y[i], c);
      } else {
        memset(y + last, 0, 16 * sizeof *y);
        for (int i = 0; i < n; ++i) y[i] = Op::finish(z[i], scale(i), shift(i), c);
      }
      for (int i = 0; i < n; i += 16) Isa::to_float16(y + i, half + i);
      for (int i = 0; i < n; ++i) store(out, i, half[i]);
    } else {
      const auto result = [&](int i) {
        if constexpr (kHalves) return Op::finish(z[i], scale(i), from_bfloat16(shift(i)), c);
        else return Op::finish(z[i], scale(i), shift(i), c);
      };
      const auto rounded = [&](int i) {
        if constexpr (std::is_base_of_v<Round, Op>) return u16(bit_cast<u32>(result(i)) >> 16);
        else if constexpr (dtype == kBfloat16) return to_bfloat16(result(i));
        else return Stored(result(i));
      };
      int i = 0;
#if defined(__clang__)  // Left to itself it takes so many at a time that short runs stay scalar.
      constexpr int kAtOnce = Isa::kLanes > 1 ? 2 * sizeof(typename Isa::Word) / sizeof(Real) : 16;
#pragma clang loop vectorize(assume_safety) vectorize_width(kAtOnce) interleave_count(1)
      for (; i < (n & -kAtOnce); ++i) store(out, i, rounded(i));
#endif
      FASTNOISE_ELEMENTWISE
      for (; i < n; ++i) store(out, i, rounded(i));
    }
  }

  alignas(64) Value z_[kBatch + kSlack];  // The values at positions first_ to first_ + held_.
  u64 first_ = 0, held_ = 0, key_index_ = 0;
  Real c_[kConstants];
  const Draw& draw_;
  Key key_;
  RoundKeys keys_;
};

// The float32 table as cubics in t itself.
template <Table table>
FASTNOISE_INLINE const auto& by_sign() {
  static_assert(table != kNoTable);
  return table == kNormalTable ? tables.by_sign : tables.exponential_by_sign;
}

template <Table table>
FASTNOISE_INLINE const float* row_of(float t) {
  return by_sign<table>()[(bit_cast<u32>(t) >> 20) - kFirstRow32];
}

// The tables, one value at a time.
template <Table table>
FASTNOISE_INLINE float look_up(float t) {
  const float* const row = row_of<table>(t);
  return fused(fused(fused(row[3], t, row[2]), t, row[1]), t, row[0]);
}

template <Table table>
FASTNOISE_INLINE double look_up(double t) {
  if constexpr (table == kNormalTable) return quantile(t, tables.f64[table_row(t)]);
  if constexpr (table == kExponentialTable) {
    return polynomial(t, tables.exponential64[exponential_row(t)]);
  }
}

}  // namespace
}  // namespace fastnoise

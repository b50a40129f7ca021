// Large contiguous tensors, and lists of contiguous tensors.
#include "device.cuh"

namespace fastnoise {

constexpr int kPerVector = sizeof(Stored) == 2 ? 8 : 4;  // Neighbouring elements of one thread.
constexpr int kVectors = kTileBlocks<sizeof(Stored)> * 4 / kPerVector;
constexpr u32 kTile = 32 * kVectors * kPerVector;

// Eight interleaved copies, one for each of the lanes that share a pass of a 16-byte load, so
// that no two ever meet in a bank. Of the float64 table only the top eight octaves fit, and one
// value in 256 reads global memory instead.
constexpr int kCopies = 8;
constexpr int kSharedRows = !Op::kTable ? 0 : sizeof(Real) == 4 ? kRows32 : 65;
constexpr int kFirstShared = sizeof(Real) == 4 ? 0 : kRows64 - kSharedRows;
__shared__ Row shared_table[kSharedRows ? kSharedRows * kCopies : 1];

struct SharedTable {
  const Row* const copy = shared_table + threadIdx.x % kCopies;

  __device__ SharedTable() {
    if constexpr (kSharedRows) {
#pragma unroll 6
      for (u32 i = threadIdx.x; i < kSharedRows * kCopies; i += blockDim.x) {
        shared_table[i] = table[kFirstShared + i / kCopies];
      }
      __syncthreads();
    }
  }

  __device__ Row operator()(Real t) const {
    if constexpr (sizeof(Real) == 4) {
      // In this order, the shift and the addition are one instruction.
      constexpr u32 kRowBytes = kCopies * sizeof(Row);
      u32 row;
      asm("and.b32 %0, %1, 0x7FF00000;" : "=r"(row) : "r"(bit_cast<u32>(float(t))));
      const u32 origin = u32(__cvta_generic_to_shared(copy)) - kFirstRow32 * kRowBytes;
      return *static_cast<const Row*>(
          __cvta_shared_to_generic(origin + row / (0x100000 / kRowBytes)));
    } else {
      const int row = table_row(t);
      return *(row >= kFirstShared ? copy + (row - kFirstShared) * kCopies : table + row);
    }
  }
};

// One warp's view of a span: element j lies at out[j] and has position origin + j.
struct Writer {
  const RoundKeys& keys;
  const SharedTable& rows;
  const Real* c;
  u64 stream, origin;
  Stored* out;
  u32 lane;

  // Any elements, one at a time.
  __device__ __forceinline__ void edge(u64 begin, u64 end) const {
    for (u64 block = (origin + begin) / 4 + lane; block * 4 < origin + end; block += 32) {
      Real z[4];
      block_values(keys, stream, u32(block), u32(block >> 32), c, rows, z);
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const u64 j = block * 4 + k - origin;
        if (j - begin >= end - begin) continue;
        const Real shift = Op::kReadsOutput ? widen(out[j]) : c[kShift];
        out[j] = narrow(Op::finish(z[k], c[kScale], shift, c));
      }
    }
  }

  // Whole tiles, within which counter word 1 is constant. Each vector's first `lag` values are
  // the last that the lane before computed, so stores stay wide at any offset.
  template <int lag>
  __device__ __forceinline__ void tiles(u64 begin, u32 count) const {
    const u64 first = (origin + begin + lag) / 4;
    Real before[4];  // What lane 31 owes lane 0.
    if (lag) block_values(keys, stream, u32(first - 1), u32((first - 1) >> 32), c, rows, before);
    u32 low = u32(first) + lane * (kPerVector / 4);
    const u32 end = low + count * (kTile / 4);
    auto* vectors = reinterpret_cast<Elements<kPerVector>*>(out + begin) + lane;
    __builtin_assume(__isGlobal(vectors));
#pragma unroll 1
    do {
      Elements<kPerVector> old[kVectors];
      FASTNOISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (Op::kReadsOutput) old[v] = vectors[32 * v];
      }
      FASTNOISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Real z[lag + kPerVector];
        FASTNOISE_UNROLL
        for (int b = 0; b < kPerVector / 4; ++b) {
          const u32 counter = low + 32 * v * (kPerVector / 4) + b;
          block_values(keys, stream, counter, u32(first >> 32), c, rows, z + lag + 4 * b);
        }
        FASTNOISE_UNROLL
        for (int k = 0; k < lag; ++k) {
          Real& owed = before[4 - lag + k];
          z[k] = __shfl_sync(~0u, lane == 31 ? owed : z[kPerVector + k], (lane + 31) % 32);
          owed = z[kPerVector + k];
        }
        FASTNOISE_UNROLL
        for (int k = 0; k < kPerVector; ++k) {
          z[k] = Op::finish(z[k], c[kScale], Op::kReadsOutput ? old[v].get(k) : c[kShift], c);
        }
        Elements<kPerVector> result;
        result.set(z);
        vectors[32 * v] = result;
      }
      vectors += 32 * kVectors;
    } while ((low += kTile / 4) != end);
  }

  __device__ __forceinline__ void chunk(u64 begin, u64 end) const {
    u64 body = (begin + kTile - 1) / kTile * kTile, tail = end / kTile * kTile;
    const int lag = int(0 - origin) & 3;
    if (body < tail && (origin + body + lag) >> 34 == (origin + tail + lag - 1) >> 34) {
      const u32 count = u32((tail - body) / kTile);
      if (lag == 0) tiles<0>(body, count);
      else if (lag == 1) tiles<1>(body, count);
      else if (lag == 2) tiles<2>(body, count);
      else tiles<3>(body, count);
    } else {
      body = tail = end;
    }
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const u64 from = side ? tail : begin, to = side ? end : body;
      if (from < to) edge(from, to);
    }
  }
};

extern "C" __global__ void __launch_bounds__(512, 1) fastnoise_dense(const DenseParams p) {
  const SharedTable rows;
  const Key key = read_key(p.draw, 0);
  const RoundKeys keys = round_keys(key.seed);
  const u32 warps = blockDim.x / 32, chunks = p.chunks_until[p.span_count - 1];
  // The shuffle tells the compiler that a warp's lanes agree, which frees many registers.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  u32 s = 0;
  // Neighbouring chunks go to different blocks, so that a short job spreads over the whole chip.
  for (u32 chunk = warp * gridDim.x + blockIdx.x; chunk < chunks; chunk += gridDim.x * warps) {
    for (u32 last = p.span_count - 1; s < last;) {
      const u32 middle = (s + last) / 2;
      if (chunk < p.chunks_until[middle]) last = middle;
      else s = middle + 1;
    }
    const Span span = p.spans[s];
    const u64 lead = span.address % kLine / sizeof(Stored), length = u64(p.chunk_tiles) * kTile;
    const u64 begin = (chunk - (s ? p.chunks_until[s - 1] : 0)) * length;
    Stored* out = reinterpret_cast<Stored*>(span.address / kLine * kLine);
    __builtin_assume(__isGlobal(out));
    const Writer writer{keys, rows, constants(p.draw, Real()), key.stream,
                        key.offset + span.start - lead, out, threadIdx.x % 32};
    writer.chunk(max(begin, lead), min(begin + length, lead + span.count));
  }
}

}  // namespace fastnoise

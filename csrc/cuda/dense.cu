// Large contiguous tensors, and lists of contiguous tensors.
#include "shared_table.cuh"

namespace fastnoise {

// A tile is what a warp computes at once. A team of warps takes neighbouring tiles in turn.
constexpr u32 kTile = FASTNOISE_TILE, kTeam = FASTNOISE_TEAM;
constexpr int kPerVector = sizeof(Stored) < 4 ? 16 / sizeof(Stored) : 4;  // A thread's neighbours.
constexpr int kVectors = kTile / 32 / kPerVector;
static_assert(kVectors > 0, "the tile is too short for this dtype");
constexpr u64 kCarry = 1ull << 34;  // Counter word 1 is constant for this many positions.

// One warp's view of a span: element j lies at out[j] and has position origin + j.
struct Writer {
  const RoundKeys& keys;
  const SharedTable& rows;
  Constants<Real> c;
  u64 stream, origin, to_input;
  Stored* out;
  u32 member, lane;  // Its place in the team, and the thread's in the warp.

  // Where the inputs of these elements lie, or else their old values.
  template <class T>
  __device__ __forceinline__ const T* source(const T* elements) const {
    const char* bytes = reinterpret_cast<const char*>(elements) + (Op::kInputs ? to_input : 0);
    return reinterpret_cast<const T*>(bytes);
  }

  // Any elements, one at a time.
  __device__ __forceinline__ void edge(u64 begin, u64 end) const {
    const u64 first = (origin + begin) / 4 + 32 * member + lane;
#pragma unroll 1
    for (u64 block = first; block * 4 < origin + end; block += 32 * kTeam) {
      Value z[4];
      block_values(keys, stream, block, c, rows, z);
      FASTNOISE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const u64 j = block * 4 + k - origin;
        if (j - begin >= end - begin) continue;
        const Wide loaded = kLoads ? widen(*source(out + j)) : 0;
        out[j] = narrow(finish(z[k], c, arguments_with(c, loaded)));
      }
    }
  }

  // Whole tiles, within which counter word 1 is constant. Each vector's first `lag` values are
  // the last that the lane before computed, so stores stay wide at any offset.
  template <int lag>
  __device__ __forceinline__ void tiles(u64 begin, u32 count) const {
    constexpr u32 kStep = kTeam * kTile / 4;
    begin += member * kTile;
    const u64 first = (origin + begin + lag) / 4;
    Value before[4];  // Lane n holds the block before the warp's nth tile, so it may take 32.
    if (lag) block_values(keys, stream, first + lane * kStep - 1, c, rows, before);
    const Blocks blocks(keys, stream, first);
    u32 low = u32(first) + lane * (kPerVector / 4), turn = 0;
    const u32 end = low + (count - member + kTeam - 1) / kTeam * kStep;
    auto* vectors = reinterpret_cast<Elements<kPerVector>*>(out + begin) + lane;
    __builtin_assume(__isGlobal(vectors));
#pragma unroll 1
    do {
      Elements<kPerVector> loaded[kVectors];
      FASTNOISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (kLoads) loaded[v] = source(vectors)[32 * v];
      }
      Value owed[4];  // What lane 31 passes to lane 0.
      FASTNOISE_UNROLL
      for (int k = 0; k < lag; ++k) owed[k] = __shfl_sync(~0u, before[4 - lag + k], turn);
      FASTNOISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Value z[lag + kPerVector];
        FASTNOISE_UNROLL
        for (int b = 0; b < kPerVector / 4; ++b) {
          blocks.values(low + 32 * v * (kPerVector / 4) + b, c, rows, z + lag + 4 * b);
        }
        FASTNOISE_UNROLL
        for (int k = 0; k < lag; ++k) {
          z[k] = __shfl_sync(~0u, lane == 31 ? owed[k] : z[kPerVector + k], (lane + 31) % 32);
          owed[k] = z[kPerVector + k];
        }
        vectors[32 * v] = finished_with(z, c, loaded[v]);
      }
      vectors += 32 * kVectors * kTeam;
      ++turn;
    } while ((low += kStep) != end);
  }

  __device__ __forceinline__ void write(u64 at, u64 end) const {
    const int lag = int(0 - origin) & 3;
    while (at < end) {
      const u64 whole = min(end - at, kCarry - (origin + at + lag) % kCarry) / kTile;
      if (at % kTile || !whole) {
        const u64 next = min(end, (at / kTile + 1) * kTile);
        edge(at, next);
        at = next;
        continue;
      }
      const u32 count = min(u32(whole), lag ? 32 * kTeam : 1 << 20);
      if (member < count) {
        if (lag == 0) tiles<0>(at, count);
        else if (lag == 1) tiles<1>(at, count);
        else if (lag == 2) tiles<2>(at, count);
        else tiles<3>(at, count);
      }
      at += count * kTile;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, FASTNOISE_RESIDENT)
    fastnoise_dense(const DenseParams p) {
  const SharedTable rows;
  const Draw& draw = with_stored_scale<Op, Real>(p.draw);
  const Key key = read_key(draw, 0);
  const RoundKeys keys = lasting_keys(key.seed);
  // The shuffle tells the compiler that a warp's lanes agree, which frees many registers.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // Neighbouring shares go to different blocks, so that a short job spreads over the whole chip.
  const u32 team = warp / kTeam * gridDim.x + blockIdx.x, teams = kThreads / 32 / kTeam * gridDim.x;
  const u32 all = p.tiles_until[p.span_count - 1], each = all / teams, spare = all % teams;
  u32 tile = team * each + min(team, spare), s = 0;
  const u32 end = tile + each + (team < spare);
  for (u32 last = p.span_count - 1; s < last;) {
    const u32 middle = (s + last) / 2;
    if (tile < p.tiles_until[middle]) last = middle;
    else s = middle + 1;
  }
  for (; tile < end; tile = p.tiles_until[s++]) {
    const Span span = p.spans[s];
    const u64 lead = span.address % kLine / sizeof(Stored), first = s ? p.tiles_until[s - 1] : 0;
    Stored* out = reinterpret_cast<Stored*>(span.address / kLine * kLine);
    __builtin_assume(__isGlobal(out));
    const u32 member = (warp + kTeam - tile % kTeam) % kTeam;  // So that short spans go round.
    const Writer writer{keys, rows, constants_of<Real>(draw, dtype), key.stream,
                        key.offset + span.start - lead, p.draw.to_input, out, member,
                        threadIdx.x % 32};
    writer.write(max((tile - first) * kTile, lead), min((end - first) * kTile, lead + span.count));
  }
}

}  // namespace fastnoise

// The table in shared memory, for kernels that run long enough to repay the copy.
#pragma once

#include "device.cuh"

namespace fastnoise {

// Eight lanes share a pass of a 16-byte load. With a copy for each, interleaved row by row, no two
// ever meet in a bank. Rows before kSingleRows are seldom read, and have one copy.
constexpr u32 kCopies = FASTNOISE_COPIES, kSingleRows = FASTNOISE_SINGLE_ROWS;
extern __shared__ Row shared_rows[];

class SharedTable {
 public:
  __device__ SharedTable() {
    if constexpr (Op::kTable) {
      using Piece = Vector<u32, 4>;
      constexpr u32 kPieces = sizeof(Row) / sizeof(Piece), kRows = sizeof table / sizeof(Row);
      constexpr u32 kAll = (kSingleRows + (kRows - kSingleRows) * kCopies) * kPieces;
      constexpr u32 kTurns = (kAll + kThreads - 1) / kThreads;
      // With no branch between them, a thread's loads are all under way before its first store.
#pragma unroll(kTurns < 12 ? kTurns : 12)
      for (u32 turn = 0; turn < kTurns; ++turn) {
        const u32 i = min(turn * kThreads + threadIdx.x, kAll - 1), slot = i / kPieces;
        const u32 row = min(slot, (slot + kSingleRows * (kCopies - 1)) / kCopies);
        const Piece* from = reinterpret_cast<const Piece*>(table + row);
        reinterpret_cast<Piece*>(shared_rows)[i] = from[i % kPieces];
      }
      __syncthreads();
    }
  }

  __device__ Row operator()(Real t) const {
    if constexpr (sizeof(Real) == 4) {
      static_assert(sizeof(Real) == 8 || kSingleRows == 0, "every float32 row has its copies");
      // In this order, the shift and the addition are one instruction.
      u32 row;
      asm("and.b32 %0, %1, 0x7FF00000;" : "=r"(row) : "r"(bit_cast<u32>(float(t))));
      return at(copy_ - kFirstRow32 * kPitch + row / (0x100000 / kPitch));
    } else {  // The two formulas cross at kSingleRows.
      const i32 row = table_row(t) + kFirstRow64, size = sizeof(Row);
      const i32 single = start_ - kFirstRow64 * size;
      const i32 copied = copy_ + kSingleRows * size - (kFirstRow64 + kSingleRows) * kPitch;
      return at(max(single + row * size, copied + row * i32(kPitch)));
    }
  }

 private:
  static constexpr u32 kPitch = kCopies * sizeof(Row);
  FASTNOISE_INLINE Row at(u32 address) {
    return *static_cast<const Row*>(__cvta_shared_to_generic(address));
  }

  const u32 start_ = u32(__cvta_generic_to_shared(shared_rows));
  const u32 copy_ = start_ + threadIdx.x % kCopies * sizeof(Row);
};

}  // namespace fastnoise

// The table in shared memory, for kernels that run long enough to repay the copy.
#pragma once

#include "device.cuh"

namespace fastnoise {

// Eight lanes share a pass of a 16-byte load. With a copy for each, interleaved row by row, no two
// ever meet in a bank. Rows before kSingleRows are seldom read, and have one copy. The
// exponential's rows for t < 0 follow the others, and are laid out alike.
constexpr u32 kCopies = FASTNOISE_COPIES, kSingleRows = FASTNOISE_SINGLE_ROWS;
constexpr u32 kLanes = kCopies ? kCopies : 1;  // With no copies, the table stays in global memory.
constexpr u32 kRows = sizeof(Real) == 4 ? kRows32 : kRows64;  // For one sign.
constexpr u32 kSlots = kSingleRows + (kRows - kSingleRows) * kCopies;
constexpr u32 kSigns = Op::kTable == kExponentialTable ? 2 : 1;
extern __shared__ Row shared_rows[];

class SharedTable {
 public:
  __device__ SharedTable() {
    if constexpr (Op::kTable && kCopies) {
      using Piece = Vector<u32, 4>;
      constexpr u32 kPieces = sizeof(Row) / sizeof(Piece), kAll = kSlots * kPieces;
      constexpr u32 kTurns = (kAll + kThreads - 1) / kThreads;
      // With no branch between them, a thread's loads are all under way before its first store.
#pragma unroll(kTurns < 12 ? kTurns : 12)
      for (u32 turn = 0; turn < kTurns; ++turn) {
        const u32 i = min(turn * kThreads + threadIdx.x, kAll - 1), slot = i / kPieces;
        const u32 row = min(slot, (slot + kSingleRows * (kCopies - 1)) / kLanes);
        FASTNOISE_UNROLL
        for (u32 sign = 0; sign < kSigns; ++sign) {
          const Piece* from = reinterpret_cast<const Piece*>(table + sign * kRows + row);
          reinterpret_cast<Piece*>(shared_rows)[sign * kAll + i] = from[i % kPieces];
        }
      }
      __syncthreads();
    }
  }

  __device__ Row operator()(Real t) const {
    const u32 half = kSigns == 1 || t > 0 ? 0 : kSlots * sizeof(Row);
    if constexpr (kCopies == 0) {
      return GlobalTable()(t);
    } else if constexpr (sizeof(Real) == 4) {
      static_assert(sizeof(Real) == 8 || kSingleRows == 0, "every float32 row has its copies");
      // In this order, the shift and the addition are one instruction.
      u32 row;
      asm("and.b32 %0, %1, 0x7FF00000;" : "=r"(row) : "r"(bit_cast<u32>(float(t))));
      return at(copy_ + half - kFirstRow32 * kPitch + row / (0x100000 / kPitch));
    } else {  // The two formulas cross at kSingleRows.
      const i32 row = table_row(t) + kFirstRow64, size = sizeof(Row);
      const i32 single = start_ - kFirstRow64 * size;
      const i32 copied = copy_ + kSingleRows * size - (kFirstRow64 + kSingleRows) * kPitch;
      return at(max(single + row * size, copied + row * i32(kPitch)) + half);
    }
  }

 private:
  static constexpr u32 kPitch = kLanes * sizeof(Row);
  FASTNOISE_INLINE Row at(u32 address) {
    return *static_cast<const Row*>(__cvta_shared_to_generic(address));
  }

  const u32 start_ = u32(__cvta_generic_to_shared(shared_rows));
  const u32 copy_ = start_ + threadIdx.x % kLanes * sizeof(Row);
};

}  // namespace fastnoise

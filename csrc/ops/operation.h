// What an operation is unless it says otherwise, and the types that its kernels work in.
// all.h explains the members.
#pragma once

#include "../values.h"

namespace fastnoise {
namespace {

struct Operation {
  static constexpr u64 kSalt = 0;
  static constexpr u32 kKind = 0, kWords = 0, kIntegers = 0, kBlocks = 0, kAttempts = 0;
  static constexpr Table kTable = kNoTable;
  static constexpr int kInputs = 0;
  static constexpr bool kIsNormal = false, kReadsOutput = false, kDense = true;
  static constexpr bool kHasTerms = false, kSums = false;

  FASTNOISE_INLINE constexpr Dtype working(Dtype dtype) {
    return dtype == kFloat64 || dtype == kInt64 ? kFloat64 : kFloat32;
  }
  FASTNOISE_INLINE constexpr Dtype operand_type(Dtype dtype, int) { return working(dtype); }
};

template <bool first, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

template <class Op, Dtype dtype>
struct TypesOf {
  template <Dtype d>
  using Element = typename Either<Op::kWords && d == kInt64, u64, typename Types<d>::Stored>::Type;

  using Stored = Element<dtype>;
  using Input = Element<Op::operand_type(dtype, 0)>;  // As it lies in memory.
  using Real = typename Types<Op::working(dtype)>::Real;
};

// Counter word 1 of h's block is that of w's, with this bit set.
constexpr u32 kThirdWord = 1 << 29;

}  // namespace
}  // namespace fastnoise

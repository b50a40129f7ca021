// The operations. Each is a struct, which the CPU and CUDA kernels take as a template argument:
//   kName          its name in Python, Triton and the known answers
//   kKind          which words it reads (docs/stream.md)
//   kDtypes        a bit for each Dtype that it writes
//   from_words     the unscaled value; with kTable, the t that the normal's table turns into it
//   finish         the result in the working type
//   kScales, kShifts   whether each element may have a scale, or a shift, of its own
//   kReadsOutput   whether the shift is the element's old value
#pragma once

#include "normal.h"
#include "permutation.h"
#include "truncated.h"
#include "uniform.h"

namespace fastnoise {

template <class... Ops>
struct List {};

// An operation's code is its place here. Exported graphs hold the codes, so add only at the end.
using Operations = List<Normal, Add, Uniform, Truncated, Permutation>;

template <u32 code, class Op, class... Rest>
FASTNOISE_INLINE auto operation_at(List<Op, Rest...>) {
  if constexpr (code == 0) return Op();
  else return operation_at<code - 1>(List<Rest...>());
}

}  // namespace fastnoise

// The operations. Each is a struct, which the CPU and CUDA kernels take as a template argument.
// operation.h has the usual values of its members, and the types that follow from them.
//   kName          its name in Python, Triton and the known answers
//   kKind, kSalt   its counter's kind bits, and what a kernel xors into every key's stream
//   kDtypes        a bit for each Dtype that it has kernels for
//   kDense         whether it has kernels for spans. All have kernels for views.
//   working        the dtype of its constants and its table, given the output's
//   kIntegers      how many exact constants it has
//   kAttempts      0, except for the operations of variate.h, which explains their steps
//   kHasTerms      whether it reads the table of sums.h, whose address is an exact constant
//   kSums          whether its value is the sum of that table's terms
//
// Operands are the tensors that it reads, with a value for each element. There are two sorts.
//   kInputs        how many it always reads, such as dropout's `input` or binomial's `count` and
//                  `prob`. Each is either apart from the output, or the very same elements.
//   kIsNormal      whether it is a normal draw, whose operands may be absent. The first multiplies
//                  the constant scale, and the second (not for Add) replaces the constant shift.
//   operand_type   the dtype of an operand, given the output's and the operand's index
//   kReadsOutput   whether it also reads each element's old value. That replaces a normal draw's
//                  shift. Otherwise combine(constants, input, old value) replaces the input.
//
// An element takes two steps, from Philox words to a value and from that to the result.
//   kWords         0: from_words(w, extra, c) gives a value in the working type. `extra` is
//                  w[i ^ 1] for float and v[i] for double, and `c` holds the rounded constants.
//                  1 to 3: from_words(w, v, h, c) gives an integer, and reads only that many of the
//                  words. `c` holds the exact constants.
//   kTable         the table that turns from_words' result, t, into the value
//   finish         (value, constants) gives the result. It also takes the element's input if it has
//                  one, or a normal draw's scale and shift. 16-bit floats arrive widened to float.
//                  The kernel keeps an integer's low bytes, and rounds a float to a 16-bit dtype.
#pragma once

#include "bernoulli.h"
#include "counts.h"
#include "derived.h"
#include "dropout.h"
#include "exponential.h"
#include "gamma.h"
#include "integers.h"
#include "multinomial.h"
#include "normal.h"
#include "permutation.h"
#include "rounding.h"
#include "slopes.h"
#include "sums.h"
#include "truncated.h"
#include "uniform.h"

namespace fastnoise {

template <class... Ops>
struct List {};

// An operation's code is its place here. Exported graphs hold the codes, so add only at the end.
using Operations = List<Normal, Add, Uniform, Truncated, Permutation, Bernoulli, Bernoulli32,
                        Bernoulli64, Dropout, Integers, Exponential, Race, Choice, Slopes, Gamma,
                        Beta, LogGamma32, LogGamma64, Weights, Normalise, Poisson, Binomial,
                        LogNormal, Cauchy, Geometric, Round, AddRound32, AddRound16, Added, Sum>;

template <u32 code, class Op, class... Rest>
FASTNOISE_INLINE auto operation_at(List<Op, Rest...>) {
  if constexpr (code == 0) return Op();
  else return operation_at<code - 1>(List<Rest...>());
}

}  // namespace fastnoise

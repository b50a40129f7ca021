// The operations. Each is a struct, which the CPU and CUDA kernels take as a template argument.
// operation.h has the usual values of its members, and the types that follow from them.
//   kName          its name in Python, Triton and the known answers
//   kKind, kSalt   its counter's kind bits, and what a kernel xors into every key's stream
//   kDtypes        a bit for each Dtype that it has kernels for
//   kDense         whether it has kernels for spans. All have kernels for views.
//   working        the dtype of its constants and its table, given the output's
//   kIntegers      how many exact constants it has
//   kAttempts      0, except for the operations of variate.h, which explains their steps
//
// An element takes two steps, from words to a value and from that to the result.
//   kWords         0: from_words(w, extra, c) gives a value in the working type. `extra` is
//                  w[i ^ 1] for float and v[i] for double, and `c` holds the rounded constants.
//                  1 to 3: from_words(w, v, h, c) gives an integer, and reads only that many of the
//                  words. In both steps `c` holds the exact constants.
//   kTable         the table that turns from_words' result, t, into the value
//   finish         (value, scale, shift, c) gives the result. An integer keeps its low bytes, and a
//                  float is rounded to a 16-bit dtype. Unless the members below say otherwise,
//                  `scale` and `shift` are the rounded constants kScale and kShift.
//   kScales        whether a view may have a factor of the scale for each element
//   kShifts        whether a view may have a shift for each element
//   scale_type, shift_type    their dtypes, given the output's. 16-bit ones are widened to float.
//   kInput         whether every job has such shifts, which are then the operation's input. It is
//                  either apart from the output, or the very same elements. For a span, see Draw.
//   kReadsOutput   whether the shift is the element's old value. With kInput too, it is
//                  fma(scale, input, old value).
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
#include "truncated.h"
#include "uniform.h"

namespace fastnoise {

template <class... Ops>
struct List {};

// An operation's code is its place here. Exported graphs hold the codes, so add only at the end.
using Operations = List<Normal, Add, Uniform, Truncated, Permutation, Bernoulli, Bernoulli32,
                        Bernoulli64, Dropout, Integers, Exponential, Race, Choice, Slopes, Gamma,
                        Beta, LogGamma32, LogGamma64, Weights, Normalise, Poisson, Binomial,
                        LogNormal, Cauchy, Geometric, Round, AddRound32, AddRound16>;

template <u32 code, class Op, class... Rest>
FASTNOISE_INLINE auto operation_at(List<Op, Rest...>) {
  if constexpr (code == 0) return Op();
  else return operation_at<code - 1>(List<Rest...>());
}

}  // namespace fastnoise

// The operations' descriptors, for code that knows an operation only by its code.
#pragma once

#include <array>

#include "../cpu/ieee.h"
#include "../ops/all.h"
#include "api.h"

namespace fastnoise {
namespace {

struct Traits {
  const char* name;
  u32 kind, dtypes, table;
  bool scales, shifts, reads_output, input, dense;
  u32 words, integers;
  u64 salt;
  Dtype (*working)(Dtype);
  Dtype (*shift_type)(Dtype);

  // From a Job's tuple, in which the exact ones come first. False after an error.
  bool read_constants(PyObject* tuple, Dtype dtype, Draw& draw) const {
    const Py_ssize_t count = PyTuple_Size(tuple) - Py_ssize_t(integers);
    if (count < 0 || count > kConstants) {
      return PyErr_SetString(PyExc_ValueError, "too few or too many constants"), false;
    }
    for (u32 k = 0; k < integers; ++k) {
      draw.integers[k] = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(tuple, k));
    }
    const IeeeMode mode;
    for (int k = 0; k < count; ++k) {
      draw.set(working(dtype), k, PyFloat_AsDouble(PyTuple_GetItem(tuple, integers + k)));
    }
    return !PyErr_Occurred();
  }
};

template <class... Ops>
constexpr std::array<Traits, sizeof...(Ops)> traits_of(List<Ops...>) {
  static_assert(((Ops::kIntegers <= kMostIntegers) && ...));
  return {{{Ops::kName, Ops::kKind, Ops::kDtypes, Ops::kTable, Ops::kScales, Ops::kShifts,
            Ops::kReadsOutput, Ops::kInput, Ops::kDense, Ops::kWords, Ops::kIntegers, Ops::kSalt,
            Ops::working, Ops::shift_type}...}};
}

constexpr auto kTraits = traits_of(Operations());

}  // namespace
}  // namespace fastnoise

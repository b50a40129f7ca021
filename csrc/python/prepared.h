// An operation's constants, which Python works out once for each set of arguments.
#pragma once

#include <float.h>

#include "torch.h"
#include "traits.h"

namespace fastnoise {
namespace {

Known dtypes("dtypes");
Attribute prepare{"prepare"};

// What `Operation.prepare` said of some arguments.
class Prepared {
 public:
  u32 op;
  u32 dtype;  // The kernel's.
  int trusted;
  Draw draw;

  // `type` is a Layout's. False if the arguments are unusual or wrong.
  bool find(PyObject* operation, PyObject* arguments, int type) {
    Question question{operation, u64(type), {}};
    double numbers[4] = {1, 0};  // These stand for tensors.
    const Py_ssize_t count = PyTuple_Size(arguments);
    if (count > 4) return false;
    for (Py_ssize_t k = 0; k < count; ++k) {
      PyObject* value = PyTuple_GetItem(arguments, k);
      question.kinds *= 4;
      if (PyFloat_CheckExact(value)) {
        numbers[k] = PyFloat_AsDouble(value);
        question.kinds += 1, question.values[k] = bit_cast<u64>(numbers[k]);
      } else if (PyLong_CheckExact(value)) {
        const i64 integer = PyLong_AsLongLong(value);
        if (integer == -1 && PyErr_Occurred()) return false;
        const IeeeMode mode;
        question.kinds += 2, question.values[k] = u64(integer);
        const_cast<volatile double&>(numbers[k]) = double(integer);
      } else if (!(tensor_type.is_type_of(value) || parameter_type.is_type_of(value))) {
        return false;
      }
    }
    // A schedule changes a normal draw's numbers at each call, so one answer serves for them all.
    const Question any_numbers{operation, question.kinds, {}};
    if (recall(any_numbers) && kTraits[op].scales) return scale_by(numbers[0], numbers[1]);
    if (recall(question)) return true;

    PyObject* constants;
    const Ref answer(PyObject_CallMethodObjArgs(operation, prepare.interned(), arguments,
                                                PyTuple_GetItem(dtypes, type), nullptr));
    if (!(answer && PyArg_ParseTuple(answer, "IIpO", &op, &dtype, &trusted, &constants))) {
      return false;
    }
    draw = {};
    if (!kTraits[op].read_constants(constants, Dtype(dtype), draw)) return false;
    question_ = kTraits[op].scales ? any_numbers : question;
    Prepared& place = place_of(question_);
    const Ref evicted(place.question_.operation);
    Py_INCREF(operation);
    return place = *this, true;
  }

 private:
  struct Question {
    PyObject* operation;
    u64 kinds;  // The dtype, then each argument's type.
    u64 values[4];
  } question_;

  static Prepared& place_of(const Question& question) {
    static Prepared remembered[1024];
    u64 hash = reinterpret_cast<u64>(question.operation) + question.kinds;
    for (u64 value : question.values) hash = (hash ^ hash >> 32 ^ value) * 0x9E3779B97F4A7C15;
    return remembered[hash >> 54];
  }

  bool recall(const Question& question) {
    const Prepared& place = place_of(question);
    return !memcmp(&place.question_, &question, sizeof question) && (*this = place, true);
  }

  // As fastnoise/_operations/normal.py. The second number is the mean, or else alpha.
  bool scale_by(volatile double sigma, volatile double second) {
    const Traits& traits = kTraits[op];
    const Dtype working = traits.working(Dtype(dtype));
    const IeeeMode mode;
    const double scale = traits.shifts ? sigma : second * sigma, shift = traits.shifts ? second : 0;
    draw.set(working, kScale, scale), draw.set(working, kShift, shift);
    const double most = working == kFloat64 ? DBL_MAX : FLT_MAX;
    return sigma >= 0 && fabs(scale) <= most && fabs(shift) <= most;
  }
};

}  // namespace
}  // namespace fastnoise

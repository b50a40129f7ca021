// An operation's constants, which Python works out once for each set of arguments.
#pragma once

#include "jobs.h"
#include "torch.h"

namespace fastnoise {
namespace {

CachedObject types("types");

// What `Operation.prepare` said of some arguments and a dtype.
class Prepared {
 public:
  u32 op;
  int type;  // A place in kTypes.
  int detaches_operands;
  int integral;  // Whether the first operand must hold whole numbers.
  int has_terms;  // Whether a table of terms follows the operands.
  double highest[kMostOperands];  // Of each operand's values, or negative if they are not checked.
  Draw draw;

  Dtype dtype() const { return kTraits[op].kernel_dtype(kTypes[type].dtype); }
  // Whether it is a normal draw whose scale and shift the host works out.
  bool is_scaled_here() const { return kTraits[op].is_normal && !has_terms; }

  // False if the arguments are unusual or wrong.
  bool find(PyObject* operation, PyObject* arguments, int wanted_type) {
    Question question{operation, u64(wanted_type), {}};
    double numbers[4] = {1, 0};  // A tensor counts as a sigma of 1, or as a mean of 0.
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
      } else if (!is_exact_tensor(value) && !PyList_CheckExact(value)) {
        return false;
      }
    }
    // A schedule changes a normal draw's numbers at each call, so one answer serves for them all.
    const Question any_numbers{operation, question.kinds, {}};
    if (recall(any_numbers) && is_scaled_here()) return scale_by(numbers[0], numbers[1]);
    if (recall(question)) return true;

    static Attribute prepare{"prepare"};
    PyObject* constants;
    const Ref answer(PyObject_CallMethodObjArgs(operation, prepare.interned(), arguments,
                                                PyTuple_GetItem(types, wanted_type), nullptr));
    type = wanted_type, draw = {};
    if (!(answer && PyArg_ParseTuple(answer, "IpOpp|dd", &op, &detaches_operands, &constants,
                                     &integral, &has_terms, highest, highest + 1) &&
          read_constants(constants, op, dtype(), draw))) {
      return false;
    }
    question_ = is_scaled_here() ? any_numbers : question;
    Prepared& place = place_of(question_);
    const Ref evicted(place.question_.operation);
    Py_INCREF(operation);
    return place = *this, true;
  }

  // Sets a normal draw's constants. False if Python has to judge the numbers.
  bool scale_by(double sigma, double second) {
    const Traits& traits = kTraits[op];
    double constants[2];
    const Dtype working = traits.working(dtype());
    const IeeeMode mode;
    normal_constants(traits, working, kTypes[type].parts == 2, sigma, second, constants);
    for (int k : {Normal::kScale, Normal::kShift}) draw.set(working, k, constants[k]);
    return const_cast<volatile double&>(sigma) >= 0 && isfinite(constants[Normal::kScale]) &&
           isfinite(constants[Normal::kShift]);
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
};

}  // namespace
}  // namespace fastnoise

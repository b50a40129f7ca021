#include "quick.h"

#include <math.h>

#include "cpu/threads.h"

namespace fastnoise {
namespace {

// In the order of _quick.py's tuple.
enum Known {
  kTensor, kParameter, kGenerator, kDtypes, kForwardAd, kPerThread, kAuto,
  kDispatchModes, kTracing, kTransforms, kGradEnabled, kInferenceMode, kForced, kThreads,
  kBumpVersion, kDefaultKey, kGpuLauncher,
  kIsContiguous, kRequiresGrad, kIsInference, kIsNeg, kIsNested, kIsCpu, kDtype, kNumel, kDataPtr,
  kCurrentLevel, kDefaultGenerator, kTake,
  kKnown
};
PyObject* known[kKnown];

// Owns a reference, or holds null after an error.
class Ref {
 public:
  explicit Ref(PyObject* object) : object_(object) {}
  Ref(const Ref&) = delete;
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

Ref call(Known function) { return Ref(PyObject_CallNoArgs(known[function])); }
Ref attribute(PyObject* object, Known name) { return Ref(PyObject_GetAttr(object, known[name])); }
Ref method(PyObject* object, Known name, PyObject* argument = nullptr) {
  return Ref(PyObject_CallMethodObjArgs(object, known[name], argument, nullptr));
}
bool is_a(PyObject* object, Known type) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == known[type];
}

// Both are false after an error, so a chain of them stops there.
bool yes(PyObject* result) { return result == Py_True; }
bool no(PyObject* result) { return result && PyObject_Not(result) == 1; }

bool read(PyObject* object, u64& value) {
  if (!object || !PyLong_CheckExact(object)) return false;
  value = PyLong_AsUnsignedLongLong(object);
  return value != ~0ull || !PyErr_Occurred();
}

// Far inside float32's range, so that neither overflow nor flush-to-zero can matter.
bool read(PyObject* object, double& value) {
  if (!PyFloat_CheckExact(object) && !PyLong_CheckExact(object)) return false;
  value = PyFloat_AsDouble(object);
  return !PyErr_Occurred() && fabs(value) < 1e18;
}

bool is_plain(PyObject* tensor) {
  if (!((is_a(tensor, kTensor) || is_a(tensor, kParameter)) && no(call(kDispatchModes)) &&
        no(call(kTracing)) && no(call(kTransforms)) && yes(method(tensor, kIsContiguous)) &&
        no(method(tensor, kIsNeg)) && no(attribute(tensor, kIsNested)))) {
    return false;
  }
  const Ref tracked = attribute(tensor, kRequiresGrad);
  if (!no(tracked) && !(yes(tracked) && no(call(kGradEnabled)))) return false;
  const Ref inference = method(tensor, kIsInference);
  if (!no(inference) && !(yes(inference) && yes(call(kInferenceMode)))) return false;
  const Ref level = attribute(known[kForwardAd], kCurrentLevel);
  return level && PyLong_AsLong(level) < 0;
}

struct Request {
  Op op;
  Dtype dtype;
  double scale, shift;
  Span span;
  Key key;
  bool on_cpu;
};

// (tensor, op, sigma, mean or alpha, generator, seed, offset, whether the tensor is new).
bool accept(PyObject* const* args, Request& r) {
  PyObject *tensor = args[0], *generator = args[4], *seed = args[5];
  u64 op, code;
  if (!(read(args[1], op) && op <= kAdd && read(args[2], r.scale) && r.scale > 1e-18 &&
        read(args[3], r.shift) && (op != kAdd || fabs(r.shift) > 1e-18) &&
        read(args[6], r.key.offset) && (yes(args[7]) || is_plain(tensor)))) {
    return false;
  }
  const Ref dtype = attribute(tensor, kDtype);
  if (!(dtype && read(PyDict_GetItem(known[kDtypes], dtype), code) &&
        read(method(tensor, kNumel), r.span.count) && r.span.count &&
        read(method(tensor, kDataPtr), r.span.address) && r.span.address)) {
    return false;
  }
  const Ref backend = call(kForced);
  if (!backend || PyUnicode_Compare(backend, known[kAuto]) != 0) return false;
  r.op = Op(op);
  r.dtype = Dtype(code);
  r.on_cpu = yes(attribute(tensor, kIsCpu));
  if (PyErr_Occurred()) return false;
  if (seed != Py_None) {
    return generator == Py_None && read(seed, r.key.seed) &&
           r.key.offset <= (1ull << 63) - r.span.count;
  }
  if (r.key.offset) return false;
  if (generator != Py_None) return is_a(generator, kGenerator);
  return attribute(known[kPerThread], kDefaultGenerator) == Py_None;
}

bool take_key(PyObject* generator, Request& r) {
  const Ref count(PyLong_FromUnsignedLongLong(r.span.count));
  if (!count) return false;
  const Ref key = generator == Py_None ? call(kDefaultKey) : method(generator, kTake, count);
  return key && read(PyTuple_GetItem(key, 0), r.key.seed) &&
         read(PyTuple_GetItem(key, 1), r.key.stream) && read(PyTuple_GetItem(key, 2), r.key.offset);
}

void fill_on_cpu(const Request& r, int threads) {
  Draw draw{r.key, 0, {}};
  draw.set(r.dtype, kScale, r.scale);
  draw.set(r.dtype, kShift, r.shift);
  PyThreadState* state = r.span.count >= kSerialElements ? PyEval_SaveThread() : nullptr;
  fill(*paths()[0], r.op, r.dtype, draw, &r.span, 1, threads);
  if (state) PyEval_RestoreThread(state);
}

}  // namespace

PyObject* py_set_quick(PyObject* const* args) {
  if (PyTuple_Size(args[0]) != kKnown) return PyErr_Format(PyExc_ValueError, "wrong length");
  Py_INCREF(args[0]);  // Kept for the life of the process.
  for (int k = 0; k < kKnown; ++k) known[k] = PyTuple_GetItem(args[0], k);
  Py_RETURN_NONE;
}

PyObject* py_quick(PyObject* const* args) {
  Request r{};
  if (!accept(args, r)) {
    // An unusual tensor may raise when asked for its address. The general path explains why.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
    Py_RETURN_FALSE;
  }
  const IeeeMode mode;
  if (r.op == kAdd) r.scale *= r.shift;
  const bool stateful = args[5] == Py_None;
  u64 threads = 1;
  if (r.on_cpu) {
    if (r.span.count >= kSerialElements && !read(call(kThreads), threads)) return nullptr;
    if (stateful && !take_key(args[4], r)) return nullptr;
    fill_on_cpu(r, int(threads));
  } else {
    const Ref launch(PyObject_CallFunction(known[kGpuLauncher], "Oii(dd)KKi", args[0], r.op,
                                           r.dtype, r.scale, r.shift, r.span.address, r.span.count,
                                           int(stateful)));
    if (launch == Py_None) Py_RETURN_FALSE;
    if (!launch || (stateful && !take_key(args[4], r))) return nullptr;
    if (!Ref(PyObject_CallFunction(launch, "KKKi", r.key.seed, r.key.stream, r.key.offset, 0))) {
      return nullptr;
    }
  }
  if (!yes(args[7]) && !Ref(PyObject_CallFunction(known[kBumpVersion], "((O))", args[0]))) {
    return nullptr;
  }
  Py_RETURN_TRUE;
}

}  // namespace fastnoise

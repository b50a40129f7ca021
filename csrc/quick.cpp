#include "quick.h"

#include <math.h>
#include <string.h>

#include <algorithm>
#include <vector>

#include "cpu/threads.h"

namespace fastnoise {
namespace {

// In the order of _quick.py's tuple.
enum Known {
  // Objects.
  kTensor, kParameter, kGenerator, kDtypes, kForwardAd, kPerThread, kWorker, kCheckpoints, kChosen,
  kAuto, kSmall, kSample, kNoArguments,
  // Functions.
  kDispatchModes, kTracing, kTransforms, kGradEnabled, kInferenceMode, kGraphTask, kForced,
  kThreads, kBumpVersion, kConstantsOf, kCapturing, kAcquire, kRelease,
  // A tensor's methods, then its properties, as descriptors.
  kIsContiguous, kIsInference, kIsNeg, kGetDevice, kNumel, kDataPtr, kStorageOffset,
  kRequiresGrad, kIsNested, kIsCpu, kIsCuda, kDtype,
  // Names.
  kCurrentLevel, kDefaultGenerator, kRedraw, kWords, kWorkerInfo, kTake, kCursor, kSeed, kStream,
  kOffset,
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
  PyObject* get() const { return object_; }

 private:
  PyObject* object_;
};

// Python's way into a C function costs about as much as these do, so it is skipped where possible.
struct Direct {
  PyCFunction function;
  PyObject* self;
  int flags;  // 0 if it must be called through Python.
} direct[kKnown];

Ref call_directly(const Direct& d, PyObject* self) {
  if (d.flags == METH_NOARGS) return Ref(d.function(self, nullptr));
  const auto erased = reinterpret_cast<void (*)()>(d.function);
  return Ref(reinterpret_cast<PyCFunctionWithKeywords>(erased)(self, known[kNoArguments], nullptr));
}

void find_direct(Known k, PyObject* callable) {
  const int flags = PyCFunction_Check(callable) ? PyCFunction_GetFlags(callable) : 0;
  direct[k] = {};
  if (flags == METH_NOARGS || flags == (METH_VARARGS | METH_KEYWORDS)) {
    direct[k] = {PyCFunction_GetFunction(callable), PyCFunction_GetSelf(callable), flags};
  }
}

Ref call(Known function) {
  if (direct[function].flags) return call_directly(direct[function], direct[function].self);
  return Ref(PyObject_CallNoArgs(known[function]));
}
Ref call(Known function, PyObject* argument) {
  return Ref(PyObject_CallFunctionObjArgs(known[function], argument, nullptr));
}
// `tensor` must be a tensor: nothing checks.
Ref method(PyObject* tensor, Known name) {
  return direct[name].flags ? call_directly(direct[name], tensor) : call(name, tensor);
}
Ref attribute(PyObject* object, Known name) { return Ref(PyObject_GetAttr(object, known[name])); }
Ref property(PyObject* tensor, Known descriptor) {
  static const auto get =
      reinterpret_cast<descrgetfunc>(PyType_GetSlot(&PyGetSetDescr_Type, Py_tp_descr_get));
  return Ref(get(known[descriptor], tensor, nullptr));
}
bool is_a(PyObject* object, Known type) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == known[type];
}

// Both are false after an error, so a chain of them stops there.
bool yes(PyObject* result) { return result == Py_True; }
bool no(PyObject* result) { return result == Py_False || (result && !PyObject_IsTrue(result)); }

bool read(PyObject* object, u64& value) {
  if (!object || !PyLong_CheckExact(object)) return false;
  // Where it is wide enough, the first is several times quicker.
  value = sizeof(long) == 8 ? PyLong_AsUnsignedLong(object) : PyLong_AsUnsignedLongLong(object);
  return value != ~0ull || !PyErr_Occurred();
}

// Far inside float32's range, so that a product of two cannot overflow.
bool read(PyObject* object, double& value) {
  if (!PyFloat_CheckExact(object) && !PyLong_CheckExact(object)) return false;
  value = PyFloat_AsDouble(object);
  return fabs(value) < 1e18 && (value != -1 || !PyErr_Occurred());
}

// Whether nothing is tracing, transforming or watching torch's operations.
bool is_eager() {
  if (!(no(call(kDispatchModes)) && no(call(kTracing)) && no(call(kTransforms)))) return false;
  const Ref level = attribute(known[kForwardAd], kCurrentLevel);
  return level && PyLong_AsLong(level) < 0;
}

bool is_plain(PyObject* tensor) {
  if (!(yes(method(tensor, kIsContiguous)) && no(method(tensor, kIsNeg)) &&
        no(property(tensor, kIsNested)))) {
    return false;
  }
  const Ref tracked = property(tensor, kRequiresGrad);
  if (!no(tracked) && !(yes(tracked) && no(call(kGradEnabled)))) return false;
  const Ref inference = method(tensor, kIsInference);
  return no(inference) || (yes(inference) && yes(call(kInferenceMode)));
}

enum { kNormal, kAdd, kUniform };
constexpr u64 kCpu = ~0ull, kEnd = 1ull << 63;

struct Request {
  u64 op, dtype, device, count;
  double constants[kHighest + 1];
  PyObject* type;  // torch's dtype. Borrowed: torch keeps it for good.
  Key key;
  Span* spans;
  size_t span_count;
  PyObject* kernel;  // For a GPU. Borrowed: back ends keep their kernels for good.
  bool strided;
};

// Adds a tensor that is not empty, and has the dtype and device of those before it.
bool add_span(PyObject* tensor, Request& r) {
  Span& span = r.spans[r.span_count];
  u64 dtype, device = kCpu;
  const Ref type = property(tensor, kDtype);
  if (!(type && read(PyDict_GetItem(known[kDtypes], type), dtype) &&
        read(method(tensor, kNumel), span.count) && span.count &&
        read(method(tensor, kDataPtr), span.address))) {
    return false;
  }
  // With no memory behind it, a view's address is just its offset, which is far below a terabyte.
  if (u64 skip;
      span.address < 1ull << 40 && !(read(method(tensor, kStorageOffset), skip) &&
                                     span.address != skip * element_bytes(Dtype(dtype)))) {
    return false;
  }
  if (!yes(property(tensor, kIsCpu)) && !(!PyErr_Occurred() && yes(property(tensor, kIsCuda)) &&
                                          read(method(tensor, kGetDevice), device) &&
                                          span.address % element_bytes(Dtype(dtype)) == 0)) {
    return false;
  }
  if (r.span_count++ && (dtype != r.dtype || device != r.device)) return false;
  span.start = r.count;
  r.count += span.count;
  r.dtype = dtype;
  r.type = type;
  r.device = device;
  return true;
}

// The order of spans matters to nothing else, so they are left sorted.
bool are_apart(Request& r) {
  if (r.span_count == 1) return true;
  Span* const end = r.spans + r.span_count;
  std::sort(r.spans, end, [](const Span& a, const Span& b) { return a.address < b.address; });
  return end == std::adjacent_find(r.spans, end, [&](const Span& a, const Span& b) {
           return a.address + a.count * element_bytes(Dtype(r.dtype)) > b.address;
         });
}

// On a GPU, only a kernel that the general path has already chosen and checked will do.
bool find_kernel(Request& r, bool stateful) {
  const Ref forced = call(kForced);
  if (!forced) return false;
  if (r.device == kCpu) return PyUnicode_Compare(forced, known[kAuto]) == 0;
  r.strided = r.span_count == 1 && r.count < PyLong_AsUnsignedLongLong(known[kSmall]);
  const Ref key(Py_BuildValue("OKKKi", forced.get(), r.device, r.op, r.dtype, int(r.strided)));
  r.kernel = key ? PyDict_GetItem(known[kChosen], key) : nullptr;
  return r.kernel && (!stateful || no(call(kCapturing, PyTuple_GetItem(key, 1))));
}

// `a` and `b` are sigma and the mean, sigma and alpha, or low and high. A tiny sigma or alpha is
// declined, so that flush-to-zero cannot matter here.
bool read_scalars(PyObject* a, PyObject* b, Request& r) {
  double &first = r.constants[kScale], &second = r.constants[kShift];
  if (!(read(a, first) && read(b, second))) return false;
  if (r.op == kUniform) return first < second;
  return r.op <= kAdd && first > 1e-18 && (r.op != kAdd || fabs(second) > 1e-18);
}

// A uniform's constants depend on the dtype.
bool find_constants(Request& r) {
  if (r.op != kUniform) return true;
  double* const c = r.constants;
  const Ref found(PyObject_CallFunction(known[kConstantsOf], "K(dd)O", r.op, c[0], c[1], r.type));
  return found && PyArg_ParseTuple(found, "dddd", c, c + 1, c + 2, c + 3);
}

// `args` are (target, op, a, b, generator, seed, offset, target is new).
bool accept(PyObject* tensors, PyObject* const* args, Request& r) {
  PyObject *generator = args[4], *seed = args[5];
  const bool is_new = yes(args[7]);
  if (!(read(args[1], r.op) && read_scalars(args[2], args[3], r) && read(args[6], r.key.offset) &&
        (is_new || is_eager()))) {
    return false;
  }
  for (Py_ssize_t t = 0, size = PyTuple_Size(tensors); t < size; ++t) {
    PyObject* tensor = PyTuple_GetItem(tensors, t);
    if (!((is_a(tensor, kTensor) || is_a(tensor, kParameter)) && (is_new || is_plain(tensor)) &&
          add_span(tensor, r))) {
      return false;
    }
  }
  if (!(r.count && are_apart(r) && find_kernel(r, seed == Py_None) && find_constants(r))) {
    return false;
  }
  if (seed != Py_None) {
    return generator == Py_None && read(seed, r.key.seed) && r.key.offset <= kEnd - r.count;
  }
  if (r.key.offset) return false;
  if (generator != Py_None) return is_a(generator, kGenerator);
  return attribute(known[kPerThread], kDefaultGenerator) == Py_None;
}

// Generator._take, where none of its special cases applies. False if one does, or after an error.
bool advance(PyObject* generator, Request& r) {
  const Ref task = call(kGraphTask);
  if (!(task && PyLong_AsLong(task) == -1 && PySet_Size(known[kCheckpoints]) == 0 &&
        attribute(known[kWorker], kWorkerInfo) == Py_None && yes(call(kAcquire)))) {
    return false;
  }
  bool done = attribute(generator, kCursor) == Py_None &&
              read(attribute(generator, kSeed), r.key.seed) &&
              read(attribute(generator, kStream), r.key.stream) &&
              read(attribute(generator, kOffset), r.key.offset) && r.key.offset <= kEnd - r.count;
  if (done) {
    const Ref next(PyLong_FromUnsignedLongLong(r.key.offset + r.count));
    done = next && PyObject_SetAttr(generator, known[kOffset], next) == 0;
  }
  PyErr_Clear();  // _take will meet the same error.
  return call(kRelease) && done;
}

// As _keys.default_key.
bool take_default_key(Request& r) {
  const Ref redraw = attribute(known[kPerThread], kRedraw);
  if (!(redraw && Ref(PyObject_CallNoArgs(redraw)))) return false;
  const Ref words = attribute(known[kPerThread], kWords);
  if (words) memcpy(&r.key, PyByteArray_AsString(words), 2 * sizeof(u64));
  return words;
}

bool take_key(PyObject* generator, Request& r) {
  if (generator == Py_None) return take_default_key(r);
  if (advance(generator, r)) return true;
  const Ref count(PyErr_Occurred() ? nullptr : PyLong_FromUnsignedLongLong(r.count));
  if (!count) return false;
  const Ref key(PyObject_CallMethodObjArgs(generator, known[kTake], count.get(), nullptr));
  return key && read(PyTuple_GetItem(key, 0), r.key.seed) &&
         read(PyTuple_GetItem(key, 1), r.key.stream) && read(PyTuple_GetItem(key, 2), r.key.offset);
}

void fill_on_cpu(const Request& r, int threads) {
  const Dtype dtype = Dtype(r.dtype);
  Draw draw{r.key, 0, {}};
  for (int k = 0; k <= kHighest; ++k) draw.set(dtype, k, r.constants[k]);
  PyThreadState* state = r.count >= kSerialElements ? PyEval_SaveThread() : nullptr;
  fill(*paths()[0], u32(r.op), dtype, draw, r.spans, r.span_count, threads);
  if (state) PyEval_RestoreThread(state);
}

bool fill_on_gpu(const Request& r) {
  const Ref spans(PyTuple_New(Py_ssize_t(3 * r.span_count)));
  Py_ssize_t at = 0;
  for (const Span* span = r.spans; spans && span < r.spans + r.span_count; ++span) {
    for (const u64 value : {span->address, span->start, span->count}) {
      PyTuple_SetItem(spans, at++, PyLong_FromUnsignedLongLong(value));
    }
  }
  if (PyErr_Occurred()) return false;
  const Ref dims(r.strided ? Py_BuildValue("((Kiiiii))", r.count, 1, 1, 0, 0, 0) : PyTuple_New(0));
  if (!dims) return false;
  const double* const c = r.constants;
  const Ref constants(Py_BuildValue(r.op == kUniform ? "(dddd)" : "(dd)", c[0], c[1], c[2], c[3]));
  return constants && Ref(PyObject_CallFunction(r.kernel, "(KKOOOiiii)KKKi", r.op, r.dtype,
                                                constants.get(), spans.get(), dims.get(), 0, 0, 0,
                                                0, r.key.seed, r.key.stream, r.key.offset, 0));
}

}  // namespace

PyObject* py_set_quick(PyObject* const* args) {
  if (PyTuple_Size(args[0]) != kKnown) return PyErr_Format(PyExc_ValueError, "wrong length");
  for (int k = kRequiresGrad; k <= kDtype; ++k) {
    if (Py_TYPE(PyTuple_GetItem(args[0], k)) != &PyGetSetDescr_Type) {
      return PyErr_Format(PyExc_TypeError, "item %d is not a built-in property", k);
    }
  }
  Py_INCREF(args[0]);  // Kept for the life of the process.
  for (int k = 0; k < kKnown; ++k) known[k] = PyTuple_GetItem(args[0], k);
  for (int k = kDispatchModes; k <= kRelease; ++k) find_direct(Known(k), known[k]);
  for (int k = kIsContiguous; k <= kStorageOffset; ++k) {
    const Ref bound(PyObject_CallMethod(known[k], "__get__", "(O)", known[kSample]));
    if (!bound) return nullptr;
    find_direct(Known(k), bound);
  }
  return Py_NewRef(Py_None);
}

PyObject* py_quick(PyObject* const* args) {
  const bool is_list = PyList_CheckExact(args[0]) || PyTuple_CheckExact(args[0]);
  const Ref tensors(is_list ? PySequence_Tuple(args[0]) : PyTuple_Pack(1, args[0]));
  if (!tensors) return nullptr;
  Span one;
  std::vector<Span> many(is_list ? size_t(PyTuple_Size(tensors)) : 0);
  Request r{};
  r.spans = is_list ? many.data() : &one;
  if (!accept(tensors, args, r)) {
    // An unusual tensor may raise when asked for its address. The general path explains why.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
    return Py_NewRef(Py_False);
  }
  const IeeeMode mode;
  if (r.op == kAdd) r.constants[kScale] *= r.constants[kShift];
  u64 threads = 1;
  if (r.count >= kSerialElements && !read(call(kThreads), threads)) return nullptr;
  if (args[5] == Py_None && !take_key(args[4], r)) return nullptr;
  if (r.device == kCpu) fill_on_cpu(r, int(threads));
  else if (!fill_on_gpu(r)) return nullptr;
  if (!yes(args[7]) && !call(kBumpVersion, tensors)) return nullptr;
  return Py_NewRef(Py_True);
}

}  // namespace fastnoise

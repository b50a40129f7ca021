// The ways into call.h: from fastnoise's own functions, and from torch's dispatcher under install.
#include <algorithm>
#include <cstring>

#include "../cpu/categories.h"
#include "../cpu/sort.h"
#include "call.h"

namespace fastnoise {
namespace {

CachedObject twister_given("twister"), exports_given("exports");
CachedObject torch_default("torch_default"), low_rank_calls("low_rank_calls");

// A bad argument or an unusual tensor may have raised, and Python's own checks will explain why.
// Anything else, such as KeyboardInterrupt, must pass.
bool may_decline() {
  return !PyErr_Occurred() || (PyErr_ExceptionMatches(PyExc_Exception) && (PyErr_Clear(), true));
}

template <class T>
PyObject* as_doubles(u64 address, u64 count) {
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, Py_ssize_t(count * sizeof(double)));
  char* const out = bytes ? PyBytes_AsString(bytes) : nullptr;
  for (u64 i = 0; out && i < count; ++i) {
    const double value = double(reinterpret_cast<const T*>(address)[i]);
    std::memcpy(out + i * sizeof value, &value, sizeof value);
  }
  return bytes;
}

// Returns None if it declines.
PyObject* attempt(PyObject* const* args) {
  Call call(args);
  if (call.accept()) return call.run();
  return may_decline() ? Py_NewRef(Py_None) : nullptr;
}

// The same for one of torch's operators. torch has seen to the version of the tensor.
PyObject* attempt_for_torch(PyObject* tensor, PyObject* operation, PyObject* arguments) {
  PyObject *const is_new = Py_True, *const formula = Py_None, *const kept = Py_None;
  PyObject* const args[] = {tensor, operation, arguments, torch_default, is_new, formula, kept};
  return arguments ? attempt(args) : nullptr;
}

// In these kernels, `self` holds the arguments of the function that made them.
PyObject* fill_kernel(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* const defaults = PyTuple_GetItem(self, 1);
  const Py_ssize_t given = PyTuple_Size(args) - 1, count = PyTuple_Size(defaults);
  if ((kwargs && PyDict_Size(kwargs)) || given < 0 || given > count) return Py_NewRef(Py_None);
  if (PyList_Size(low_rank_calls)) return Py_NewRef(Py_None);  // Python looks at who is calling.
  const bool reverse = yes(PyTuple_GetItem(self, 2));
  const Ref arguments(make_tuple(size_t(count), [&](size_t place) {
    const Py_ssize_t k = reverse ? count - 1 - Py_ssize_t(place) : Py_ssize_t(place);
    return Py_NewRef(k < given ? PyTuple_GetItem(args, k + 1) : PyTuple_GetItem(defaults, k));
  }));
  return attempt_for_torch(PyTuple_GetItem(args, 0), PyTuple_GetItem(self, 0), arguments);
}

PyObject* randperm_kernel(PyObject* self, PyObject* args, PyObject* kwargs) {
  static Attribute out_name{"out"}, generator_name{"generator"};
  PyObject* const tensor = kwargs ? PyDict_GetItemWithError(kwargs, out_name.interned()) : nullptr;
  Layout out;
  u64 n;
  if (!(tensor && PyDict_GetItemWithError(kwargs, generator_name.interned()) == Py_None &&
        read(PyTuple_GetItem(args, 0), n) && n < kSerialElements && describe(tensor, out) &&
        out.device == kCpu && out.ndim == 1 && out.contiguous && out.count == n)) {
    return may_decline() ? Py_NewRef(Py_None) : nullptr;
  }
  PyObject* const result = attempt_for_torch(tensor, PyTuple_GetItem(self, 0), Ref(PyTuple_New(0)));
  if (result == tensor) argsort(reinterpret_cast<i64*>(out.address), u32(n), 1);
  return result;
}

// A kernel that tries `first`, and hands what that declines to the last of `count` arguments.
template <PyCFunctionWithKeywords first>
PyObject* in_front(PyObject* const* args, size_t count) {
  const PyCFunctionWithKeywords both = [](PyObject* self, PyObject* args, PyObject* kwargs) {
    return guarded([=] {
      const Ref result(exchange ? first(self, args, kwargs) : Py_NewRef(Py_None));
      if (result != Py_None) return Py_XNewRef(result);
      return PyObject_Call(PyTuple_GetItem(self, PyTuple_Size(self) - 1), args, kwargs);
    });
  };
  static PyMethodDef kernel{"kernel", erased(both), METH_VARARGS | METH_KEYWORDS, nullptr};
  const Ref self(make_tuple(count, [args](size_t i) { return Py_NewRef(args[i]); }));
  return self ? PyCFunction_New(&kernel, self) : nullptr;
}

}  // namespace

PyObject* py_shortcut(PyObject* const* args) { return attempt(args); }
PyObject* py_fill_kernel(PyObject* const* args) { return in_front<fill_kernel>(args, 4); }
PyObject* py_randperm_kernel(PyObject* const* args) { return in_front<randperm_kernel>(args, 2); }

PyObject* py_configure(PyObject* const* args) {
  exchange = nullptr, has_exports = false, twister = Twister();
  if (!CachedObject::configure(args[0])) return nullptr;
  const auto* table = static_cast<DlExchange*>(PyCapsule_GetPointer(dlpack, "dlpack_exchange_api"));
  PyErr_Clear();
  if (table && table->major == 1 && table->describe && sizeof(void*) == 8) {
    exchange = table;
    has_exports = PyBytes_Check(exports_given) && PyBytes_Size(exports_given) == sizeof exports;
    if (has_exports) memcpy(&exports, PyBytes_AsString(exports_given), sizeof exports);
    if (twister_given != Py_None) twister = Twister(twister_given);
  }
  check_python();
  return Py_BuildValue("NNN", PyBool_FromLong(!!exchange), PyBool_FromLong(has_exports),
                       PyBool_FromLong(!!twister));
}

PyObject* py_twister_key(PyObject* const* args) {
  Key key{};
  if (!may_read_twister(yes(args[0]))) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  twister.take(key);
  return key_tuple(key);
}

PyObject* py_default_key(PyObject* const* args) {
  const int device = int(PyLong_AsLong(args[0]));
  Key key{};
  if (exchange && is_not_capturing(device) && take_default_key(device, yes(args[1]), key)) {
    return key_tuple(key);
  }
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyObject* py_gpu_key(PyObject* const* args) {
  const Key key = gpu_key(integer(args[0]), integer(args[1]));
  check_python();
  return key_tuple(key);
}

PyObject* py_take_gpu_state(PyObject* const* args) {
  u64 seed, offset;
  if (take_gpu_state(args[0], seed, offset)) return Py_BuildValue("KK", seed, offset);
  return require(false, "the generator's seed and offset are not integers"), nullptr;
}

PyObject* py_is_eager_memory(PyObject* const* args) {
  Layout layout;
  if (exchange && is_eager() && describe(args[0], layout)) return Py_NewRef(Py_True);
  return may_decline() ? Py_NewRef(Py_False) : nullptr;
}

PyObject* py_small_rows(PyObject* const* args) {
  Layout w;
  u64 samples;
  if (exchange && read(args[1], samples) && i64(samples) > 0 && PyBool_Check(args[2]) &&
      is_eager() && Tensor().read(args[0], w) && w.device == kCpu && w.contiguous &&
      (w.ndim == 1 || w.ndim == 2) && w.count < kSerialElements && samples < kSerialElements &&
      (w.type == kFloat32 || w.type == kFloat64)) {
    const u64 n = u64(w.sizes[w.ndim - 1]), needed = yes(args[2]) ? 1 : samples;
    const Rows job{w.address, w.count / n, n, w.item_bytes, 0, needed, 1};
    if (first_refused(job) == job.rows) {
      return Py_BuildValue("KKKK", job.input, job.rows, job.n, job.size);
    }
  }
  return may_decline() ? Py_NewRef(Py_None) : nullptr;
}

PyObject* py_as_doubles(PyObject* const* args) {
  Layout t;
  u64 most;
  if (exchange && read(args[1], most) && is_eager() && Tensor().read(args[0], t) &&
      t.device == kCpu && t.contiguous) {
    const u64 count = std::min<u64>(t.count, most);
    if (t.type == kFloat32) return as_doubles<float>(t.address, count);
    if (t.type == kFloat64) return as_doubles<double>(t.address, count);
    if (t.type == kInt64) return as_doubles<i64>(t.address, count);
  }
  return may_decline() ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace fastnoise

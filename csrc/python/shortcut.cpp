// The ways into call.h: from fastnoise's own functions, and from torch's dispatcher under install.
#include <new>

#include "../cpu/categories.h"
#include "../cpu/sort.h"
#include "call.h"

namespace fastnoise {
namespace {

Known twister_given("twister"), native_given("native");

// A bad argument or an unusual tensor may have raised, and the general way explains why.
bool may_decline() {
  return !PyErr_Occurred() || (PyErr_ExceptionMatches(PyExc_Exception) && (PyErr_Clear(), true));
}

// Null if it declines, or after an error.
PyObject* plain_cpu_draw(PyObject* tensor, PyObject* operation, PyObject* arguments) {
  const Ref zero(PyLong_FromLong(0));
  PyObject* const all[] = {tensor, operation, arguments, Py_None, Py_None,
                           zero,   Py_True,   Py_None,   Py_None};
  Call call(all);
  return arguments && key_is_plain() && call.accept() && call.is_on_cpu() ? call.run() : nullptr;
}

// In these kernels, `self` holds the arguments of the function that made them.
PyObject* fill_kernel(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* const defaults = PyTuple_GetItem(self, 2);
  const Py_ssize_t given = PyTuple_Size(args) - 1, count = PyTuple_Size(defaults);
  if ((kwargs && PyDict_Size(kwargs)) || given < 0 || given > count) return nullptr;
  const Ref arguments(PyTuple_New(count));
  const bool reverse = yes(PyTuple_GetItem(self, 3));
  for (Py_ssize_t k = 0; arguments && k < count; ++k) {
    PyObject* value = k < given ? PyTuple_GetItem(args, k + 1) : PyTuple_GetItem(defaults, k);
    PyTuple_SetItem(arguments, reverse ? count - 1 - k : k, Py_NewRef(value));
  }
  return plain_cpu_draw(PyTuple_GetItem(args, 0), PyTuple_GetItem(self, 1), arguments);
}

PyObject* randperm_kernel(PyObject* self, PyObject* args, PyObject* kwargs) {
  static Attribute out_name{"out"}, generator_name{"generator"};
  PyObject* const tensor = kwargs ? PyDict_GetItemWithError(kwargs, out_name.interned()) : nullptr;
  Layout out;
  u64 n;
  if (!(exchange && tensor &&
        PyDict_GetItemWithError(kwargs, generator_name.interned()) == Py_None &&
        read(PyTuple_GetItem(args, 0), n) && n < kSerialElements && out.read(tensor) &&
        out.ndim == 1 && out.contiguous && out.count == n)) {
    return nullptr;
  }
  PyObject* const result = plain_cpu_draw(tensor, PyTuple_GetItem(self, 1), Ref(PyTuple_New(0)));
  if (result) argsort(reinterpret_cast<i64*>(out.address), u32(n), 1);
  return result;
}

template <PyCFunctionWithKeywords first>
PyObject* in_front(PyObject* self) {
  const PyCFunctionWithKeywords both = [](PyObject* self, PyObject* args, PyObject* kwargs) {
    try {
      PyObject* const result = first(self, args, kwargs);
      return result || !may_decline() ? result
                                      : PyObject_Call(PyTuple_GetItem(self, 0), args, kwargs);
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  static PyMethodDef kernel{"kernel",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(both)),
                            METH_VARARGS | METH_KEYWORDS, nullptr};
  return self ? PyCFunction_New(&kernel, self) : nullptr;
}

}  // namespace

PyObject* py_fill_kernel(PyObject* const* args) {
  return in_front<fill_kernel>(Ref(PyTuple_Pack(4, args[0], args[1], args[2], args[3])));
}

PyObject* py_randperm_kernel(PyObject* const* args) {
  return in_front<randperm_kernel>(Ref(PyTuple_Pack(2, args[0], args[1])));
}

PyObject* py_configure(PyObject* const* args) {
  exchange = nullptr, twister = Twister();
  if (!Known::configure(args[0])) return nullptr;
  const auto* table = static_cast<DlExchange*>(PyCapsule_GetPointer(dlpack, "dlpack_exchange_api"));
  if (table && table->major == 1 && table->describe && sizeof(void*) == 8 &&
      PyBytes_Size(native_given) == sizeof native) {
    memcpy(&native, PyBytes_AsString(native_given), sizeof native);
    exchange = table, twister = Twister(twister_given);
  }
  PyErr_Clear();
  return Py_NewRef(Py_None);
}

PyObject* py_plain_key(PyObject* const*) {
  Key key;
  if (!key_is_plain()) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  twister.take(key);
  return Py_BuildValue("KKi", key.seed, key.stream, 0);
}

PyObject* py_key_is_plain(PyObject* const*) {
  const bool plain = key_is_plain() && block_generator(per_thread) == Py_None;
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(plain);
}

PyObject* py_small_rows(PyObject* const* args) {
  Layout w;
  u64 samples;
  if (exchange && read(args[1], samples) && i64(samples) > 0 && PyBool_Check(args[2]) &&
      is_eager() && w.read(args[0]) && w.is_backed(args[0]) && w.device == kCpu && w.contiguous &&
      (w.ndim == 1 || w.ndim == 2) && w.count < kSerialElements && samples < kSerialElements &&
      (w.dtype == kFloat32 || w.dtype == kFloat64)) {
    const u64 n = w.sizes[w.ndim - 1], needed = yes(args[2]) ? 1 : samples;
    const Rows job{w.address, w.count / n, n, u64(element_bytes(w.dtype)), 0, needed, 1};
    if (first_refused(job) == job.rows) {
      return Py_BuildValue("KKKK", job.input, job.rows, job.n, job.size);
    }
  }
  return may_decline() ? Py_NewRef(Py_None) : nullptr;
}

PyObject* py_shortcut(PyObject* const* args) {
  Call call(args);
  if (call.accept()) return call.run();
  return may_decline() ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace fastnoise

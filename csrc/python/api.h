// What the files of the extension share. They use CPython's limited API and nothing of torch's, so
// one build serves every version of both. fastnoise/_C.pyi documents the functions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <chrono>
#include <new>
#include <stdexcept>
#include <thread>

#include "../job.h"
#include "../plan/few.h"

namespace fastnoise {

// Owns a reference, or holds null after an error.
class Ref {
 public:
  explicit Ref(PyObject* object = nullptr) : object_(object) {}
  Ref(const Ref&) = delete;
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* hold(PyObject* object) { return object_ = object; }  // It must be empty.

 private:
  PyObject* object_;
};

// Owns several references.
struct Refs : Few<PyObject*, 2> {
  ~Refs() {
    for (PyObject* object : *this) Py_XDECREF(object);
  }
  PyObject* hold(PyObject* object) { return add() = object; }
};

// A tuple of the new references that `item(0)`, `item(1)` and so on return.
template <class Item>
PyObject* make_tuple(size_t size, Item item) {
  const Ref items(PyTuple_New(Py_ssize_t(size)));
  for (size_t i = 0; items && i < size; ++i) {
    PyObject* const each = item(i);
    if (!each) return nullptr;
    PyTuple_SetItem(items, Py_ssize_t(i), each);
  }
  return Py_XNewRef(items);
}

class WithoutGil {
 public:
  explicit WithoutGil(bool release) : state_(release ? PyEval_SaveThread() : nullptr) {}
  // While the interpreter exits, Python ends a daemon thread here by unwinding its stack, which
  // would abort the process. The thread sleeps instead, as it does from Python 3.14 on.
  ~WithoutGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_;
};

struct PythonError {};  // Python's error indicator is set.

inline void check_python() {
  if (PyErr_Occurred()) throw PythonError();
}

inline void require(bool condition, const char* message) {
  check_python();
  if (!condition) throw std::invalid_argument(message);
}

inline u64 integer(PyObject* object) { return PyLong_AsUnsignedLongLongMask(object); }
inline u64 item(PyObject* tuple, Py_ssize_t k) { return integer(PyTuple_GetItem(tuple, k)); }

// Calls `function`, and turns what it throws into Python's error.
template <class Function>
PyObject* guarded(Function function) {
  try {
    return function();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

template <class Function>
PyCFunction erased(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

inline PyObject* key_tuple(const Key& key) {
  return Py_BuildValue("KKK", key.seed, key.stream, key.offset);
}

// The bytes of a Generator's `_words`.
struct Words {
  Key key;
  bool direct;  // Whether positions may be taken without asking Python.
};

inline Words* words_of(PyObject* bytes) {
  if (bytes && PyByteArray_Size(bytes) > Py_ssize_t(sizeof(Key))) {
    return reinterpret_cast<Words*>(PyByteArray_AsString(bytes));
  }
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "not a Generator's words");
  return nullptr;
}

inline bool fits_stream(u64 offset, u64 count) { return count <= (1ull << 63) - offset; }

// The one place where Generators move by a draw. Each gives a key, and moves `count` positions on.
// If one would pass the stream's end, none moves, and its key is the last in `keys`. The caller
// holds the GIL, so no other thread can see a part of this.
inline bool take_each(const Few<Words*, 8>& generators, u64 count, Few<Key, 8>& keys) {
  keys.reserve(generators.size());
  for (Words* words : generators) {
    if (!fits_stream((keys.add() = words->key).offset, count)) {
      for (size_t moved = keys.size(); moved--;) generators[moved]->key = keys[moved];
      return false;
    }
    words->key.offset += count;
  }
  return true;
}

using Function = PyObject*(PyObject* const* args);
Function py_configure, py_shortcut, py_fill_kernel, py_randperm_kernel;
Function py_default_key, py_twister_key, py_gpu_key, py_take_gpu_state;
Function py_small_rows, py_as_doubles;
Function py_plan, py_is_backed, py_shares_memory, py_normal_constants;
Function py_is_eager_memory, py_cpu_fill, py_cuda_kernel, py_cuda_launch;

}  // namespace fastnoise

// What the files of the extension share. They use CPython's limited API and nothing of torch's, so
// one build serves every version of both. fastnoise/_C.pyi documents the functions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <chrono>
#include <thread>

#include "../job.h"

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

// The bytes of a Generator's `_words`.
struct Words {
  Key key;
  bool direct;  // Whether positions may be taken without asking Python.

  // The one place where a Generator moves by a draw. False if it would pass the stream's end.
  bool take(u64 count, Key& taken) {
    taken = key;
    const bool fits = count <= (1ull << 63) - key.offset;
    key.offset += fits * count;
    return fits;
  }
};

inline Words* words_of(PyObject* bytes) {
  if (bytes && PyByteArray_Size(bytes) > Py_ssize_t(sizeof(Key))) {
    return reinterpret_cast<Words*>(PyByteArray_AsString(bytes));
  }
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "not a Generator's words");
  return nullptr;
}

PyObject* py_configure(PyObject* const* args);
PyObject* py_shortcut(PyObject* const* args);
PyObject* py_small_rows(PyObject* const* args);
PyObject* py_fill_kernel(PyObject* const* args);
PyObject* py_randperm_kernel(PyObject* const* args);
PyObject* py_plain_key(PyObject* const* args);
PyObject* py_key_is_plain(PyObject* const* args);

}  // namespace fastnoise

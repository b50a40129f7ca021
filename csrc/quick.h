// The commonest draws with no Python in between: plain, contiguous tensors of one real dtype on one
// device. For small tensors the checks cost more than the noise. See fastnoise/_quick.py.
#pragma once

#include <Python.h>

namespace fastnoise {

PyObject* py_set_quick(PyObject* const* args);
PyObject* py_quick(PyObject* const* args);

}  // namespace fastnoise

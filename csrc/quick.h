// The commonest draw with no Python in between: one plain, contiguous, real tensor. For a small
// tensor the checks cost more than the noise. See fastnoise/_quick.py.
#pragma once

#include <Python.h>

namespace fastnoise {

PyObject* py_set_quick(PyObject* const* args);
PyObject* py_quick(PyObject* const* args);

}  // namespace fastnoise

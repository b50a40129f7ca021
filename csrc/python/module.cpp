// fastnoise._C: the list of the module's functions, and those that only unpack their arguments.
#include <type_traits>

#include "../cpu/categories.h"
#include "../cpu/simplex.h"
#include "../cpu/sort.h"
#include "../cpu/threads.h"
#include "../replay/replay.h"
#include "jobs.h"

namespace fastnoise {
namespace {

PyObject* py_set_tables(PyObject* const* args) {
  require(PyBytes_Size(args[0]) == kTableBytes, "wrong number of bytes");
  set_tables(PyBytes_AsString(args[0]));
  return Py_NewRef(Py_None);
}

PyObject* py_operations(PyObject* const*) {
  const Ref all(PyList_New(kTraits.size()));
  for (size_t code = 0; all && code < kTraits.size(); ++code) {
    const Traits& t = kTraits[code];
    const auto by_dtype = [](auto type) {
      return make_tuple(kDtypeCount, [=](size_t d) { return PyLong_FromLong(type(Dtype(d))); });
    };
    PyObject* const operand_types = make_tuple(size_t(t.operand_count()), [&](size_t k) {
      return by_dtype([&](Dtype dtype) { return t.operand_type(dtype, int(k)); });
    });
    PyList_SetItem(all, Py_ssize_t(code),
                   Py_BuildValue("sIIIiiiiiiIIIIKNN", t.name, t.kind, t.dtypes, t.table,
                                 t.is_normal, t.reads_output, t.dense, t.has_terms, t.sums,
                                 t.inputs, t.words, t.integers, t.blocks, t.attempts, t.salt,
                                 by_dtype(t.working), operand_types));
  }
  check_python();
  return Py_NewRef(all);
}

PyObject* py_cpu_paths(PyObject* const*) {
  PyObject* names = PyList_New(0);
  for (const Path* const* path = paths(); names && *path; ++path) {
    PyObject* name = PyUnicode_FromString((*path)->name);
    if (!name || PyList_Append(names, name)) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* py_take(PyObject* const* args) {
  const u64 count = integer(args[1]);
  Few<Words*, 8> generators;
  for (Py_ssize_t i = 0; i < PyList_Size(args[0]); ++i) {
    generators.add() = words_of(PyList_GetItem(args[0], i));
  }
  check_python();
  Few<Key, 8> keys;
  if (!take_each(generators, count, keys)) return Py_BuildValue("K", keys.end()[-1].offset);
  return make_tuple(keys.size(), [&](size_t i) {
    return Py_BuildValue("KKK", keys[i].seed, keys[i].stream, keys[i].offset);
  });
}

PyObject* py_replay(PyObject* const* args) {
  const Path& path = path_at(args[0]);
  const int threads = int(integer(args[1]));
  const replay::Launch launch{integer(args[2]),          integer(args[3]),
                              integer(args[4]),          integer(args[5]),
                              integer(args[6]),          PyFloat_AsDouble(args[7]),
                              PyFloat_AsDouble(args[8]), integer(args[9]) != 0};
  require(launch.address && launch.grid && launch.grid % replay::kTile == 0, "no such launch");
  {
    const WithoutGil released(launch.count >= kSerialElements);
    replay::fill(path, launch, threads);
  }
  return Py_NewRef(Py_None);
}

PyObject* py_argsort(PyObject* const* args) {
  const u64 address = integer(args[0]), count = integer(args[1]);
  const int threads = int(integer(args[2]));
  require(count >> 32 == 0 && (address || !count) && address % sizeof(i64) == 0, "no such keys");
  {
    const WithoutGil released(count >= kSerialElements);
    argsort(reinterpret_cast<i64*>(address), u32(count), threads);
  }
  return Py_NewRef(Py_None);
}

template <auto step>
PyObject* py_rows(PyObject* const* args) {
  const Rows job{integer(args[0]), integer(args[1]), integer(args[2]),     integer(args[3]),
                 integer(args[4]), integer(args[5]), int(integer(args[6]))};
  require(job.input && job.rows && job.n && job.count, "no such rows");
  u64 result = 0;
  {
    const WithoutGil released(job.rows * (job.n + job.count) >= kSerialElements);
    if constexpr (std::is_void_v<decltype(step(job))>) step(job);
    else result = step(job);
  }
  return PyLong_FromUnsignedLongLong(result);
}

PyObject* py_to_simplex(PyObject* const* args) {
  double* const logs = reinterpret_cast<double*>(integer(args[0]));
  const u64 count = integer(args[1]), n = integer(args[2]);
  const u64 out = integer(args[3]), bytes = integer(args[4]);
  require(logs && out && n && count % n == 0 && (bytes == 4 || bytes == 8), "no such rows");
  if (bytes == 4) to_simplex(logs, count, n, reinterpret_cast<float*>(out));
  else to_simplex(logs, count, n, reinterpret_cast<double*>(out));
  return Py_NewRef(Py_None);
}

PyObject* py_exactly(PyObject* const* args) {
  const IeeeMode mode;
  return PyObject_CallObject(args[0], args[1]);
}

PyObject* py_advise_huge_pages(PyObject* const* args) {
  const u64 address = integer(args[0]), bytes = integer(args[1]);
  check_python();
  advise_huge_pages(address, bytes);
  return Py_NewRef(Py_None);
}

template <Function* function, Py_ssize_t arity>
PyObject* call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != arity) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", arity);
  return guarded([args] { return function(args); });
}

template <Function* function, Py_ssize_t arity>
PyMethodDef method(const char* name) {
  return {name, erased(call<function, arity>), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    method<py_set_tables, 1>("set_tables"),
    method<py_operations, 0>("operations"),
    method<py_cpu_paths, 0>("cpu_paths"),
    method<py_cpu_fill, 7>("cpu_fill"),
    method<py_cuda_kernel, 4>("cuda_kernel"),
    method<py_cuda_launch, 5>("cuda_launch"),
    method<py_plan, 5>("plan"),
    method<py_is_backed, 6>("is_backed"),
    method<py_shares_memory, 2>("shares_memory"),
    method<py_normal_constants, 4>("normal_constants"),
    method<py_configure, 1>("configure"),
    method<py_shortcut, 7>("shortcut"),
    method<py_fill_kernel, 4>("fill_kernel"),
    method<py_randperm_kernel, 2>("randperm_kernel"),
    method<py_default_key, 2>("default_key"),
    method<py_twister_key, 1>("twister_key"),
    method<py_gpu_key, 2>("gpu_key"),
    method<py_take_gpu_state, 1>("take_gpu_state"),
    method<py_is_eager_memory, 1>("is_eager_memory"),
    method<py_take, 2>("take"),
    method<py_replay, 10>("replay"),
    method<py_argsort, 3>("argsort"),
    method<py_rows<first_refused>, 7>("first_refused"),
    method<py_rows<winners>, 7>("winners"),
    method<py_rows<choose>, 7>("choose"),
    method<py_to_simplex, 5>("to_simplex"),
    method<py_small_rows, 3>("small_rows"),
    method<py_as_doubles, 2>("as_doubles"),
    method<py_exactly, 2>("exactly"),
    method<py_advise_huge_pages, 2>("advise_huge_pages"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "fastnoise._C", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastnoise

PyMODINIT_FUNC PyInit__C() { return PyModuleDef_Init(&fastnoise::definition); }

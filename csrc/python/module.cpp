// fastnoise._C: turns Python's job tuples into structs, and lists the module's functions.
#include <new>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "../cpu/categories.h"
#include "../cpu/sort.h"
#include "../cpu/threads.h"
#include "../cuda/launch.h"
#include "../replay/replay.h"
#include "traits.h"

namespace fastnoise {
namespace {

struct PythonError {};  // Python's error indicator is set.

void check_python() {
  if (PyErr_Occurred()) throw PythonError();
}

void require(bool condition, const char* message) {
  check_python();
  if (!condition) throw std::invalid_argument(message);
}

u64 integer(PyObject* object) { return PyLong_AsUnsignedLongLongMask(object); }
u64 item(PyObject* tuple, Py_ssize_t index) { return integer(PyTuple_GetItem(tuple, index)); }

// (op, dtype, constants, spans, dims, run, scales, shifts, row), then seed, stream, offset, keys.
class Job {
 public:
  explicit Job(PyObject* const* args) {
    PyObject* job = args[0];
    require(PyTuple_Size(job) == 9, "a job has nine fields");
    const u64 op_code = item(job, 0), dtype_code = item(job, 1);
    require(op_code < kTraits.size() && dtype_code < kDtypeCount &&
                kTraits[op_code].dtypes >> dtype_code & 1,
            "no such kernel");
    op = u32(op_code);
    dtype = Dtype(dtype_code);
    draw = {{integer(args[1]), integer(args[2]), integer(args[3])}, integer(args[4]), {}};
    if (!kTraits[op].read_constants(PyTuple_GetItem(job, 2), dtype, draw)) throw PythonError();
    read_spans(PyTuple_GetItem(job, 3));
    read_view(job);
    require(view.ndim || kTraits[op].dense, "this operation takes only views");
    if (!kTraits[op].input) return;
    require(item(job, 7) && (view.ndim || span_count == 1), "it needs an input, and one span");
    if (!view.ndim) draw.to_input = item(job, 7) - first_.address;
  }

  u32 op;
  Dtype dtype;
  Draw draw;
  const Span* spans = &first_;
  size_t span_count;
  u64 elements = 0;
  View view;  // Only if view.ndim is not 0.

 private:
  void read_spans(PyObject* tuple) {
    const Py_ssize_t size = PyTuple_Size(tuple);
    require(size > 0 && size % 3 == 0, "spans come as address, start and count");
    span_count = size_t(size / 3);
    for (Py_ssize_t i = 0; i < size; i += 3) {
      first_ = {item(tuple, i), item(tuple, i + 1), item(tuple, i + 2)};
      require(first_.count > 0, "a span is empty");
      elements += first_.count;
      if (size > 3) many_.push_back(first_);
    }
    if (size > 3) spans = many_.data();
  }

  void read_view(PyObject* job) {
    PyObject* dims = PyTuple_GetItem(job, 4);
    view.ndim = i32(PyTuple_Size(dims));
    if (view.ndim == 0) return;
    view.address = first_.address;
    view.start = first_.start;
    view.run = i32(item(job, 5));
    view.scales = item(job, 6);
    view.shifts = item(job, 7);
    if (draw.keys) draw.keys += item(job, 8) * sizeof(Key);
    require(view.ndim <= kMaxDims && view.run >= 0 && view.run < view.ndim &&
                elements <= kMaxViewElements,
            "a view is out of range");
    for (int d = 0; d < view.ndim; ++d) {
      PyObject* dim = PyTuple_GetItem(dims, d);
      require(PyTuple_Size(dim) == 6, "a dimension has six fields");
      view.dims[d] = {item(dim, 0),
                      {item(dim, 1), item(dim, 2), item(dim, 3), item(dim, 4), item(dim, 5)}};
      require(draw.keys || !view.dims[d].steps.key, "a key for each row needs a table of keys");
    }
  }

  Span first_;
  std::vector<Span> many_;
};

const char* bytes_of_size(PyObject* object, size_t size) {
  require(PyBytes_Size(object) == Py_ssize_t(size), "wrong number of bytes");
  return PyBytes_AsString(object);
}

const Path& path_at(PyObject* index) {
  const Path* const* path = paths();
  for (u64 skip = integer(index); skip && *path; --skip) ++path;
  require(*path != nullptr, "no such CPU path");
  return **path;
}

PyObject* py_set_tables(PyObject* const* args) {
  set_tables(bytes_of_size(args[0], kTableBytes));
  return Py_NewRef(Py_None);
}

PyObject* py_operations(PyObject* const*) {
  const Ref all(PyList_New(kTraits.size()));
  for (size_t code = 0; all && code < kTraits.size(); ++code) {
    const Traits& t = kTraits[code];
    char working[kDtypeCount], shift_type[kDtypeCount];
    for (int d = 0; d < kDtypeCount; ++d) {
      working[d] = char(t.working(Dtype(d))), shift_type[d] = char(t.shift_type(Dtype(d)));
    }
    PyList_SetItem(all, Py_ssize_t(code),
                   Py_BuildValue("sIIIiiiiiIIKy#y#", t.name, t.kind, t.dtypes, t.table, t.scales,
                                 t.shifts, t.reads_output, t.input, t.dense, t.words, t.integers,
                                 t.salt, working, Py_ssize_t(kDtypeCount), shift_type,
                                 Py_ssize_t(kDtypeCount)));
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

PyObject* py_cpu_fill(PyObject* const* args) {
  const Path& path = path_at(args[0]);
  const int threads = int(integer(args[1]));
  const Job job(args + 2);
  {
    const WithoutGil released(job.elements >= kSerialElements);
    if (job.view.ndim) fill(path, job.op, job.dtype, job.draw, job.view, threads);
    else fill(path, job.op, job.dtype, job.draw, job.spans, job.span_count, threads);
  }
  return Py_NewRef(Py_None);
}

PyObject* py_cuda_launch(PyObject* const* args) {
  CudaKernel kernel;
  memcpy(&kernel, bytes_of_size(args[0], sizeof kernel), sizeof kernel);
  void* stream = reinterpret_cast<void*>(integer(args[1]));
  const Job job(args + 2);
  int result;
  {
    const WithoutGil released(true);  // A launch waits when the device's queue is full.
    result = job.view.ndim ? launch(kernel, stream, job.draw, job.view)
                           : launch(kernel, stream, job.dtype, job.draw, job.spans, job.span_count);
  }
  return PyLong_FromLong(result);
}

PyObject* py_take(PyObject* const* args) {
  const u64 count = integer(args[1]);
  const Py_ssize_t size = PyList_Size(args[0]);
  check_python();
  std::vector<std::pair<Words*, Key>> all;
  for (Py_ssize_t i = 0; i < size; ++i) {
    all.push_back({words_of(PyList_GetItem(args[0], i)), {}});
    check_python();
  }
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].first->take(count, all[i].second)) continue;
    for (size_t moved = i; moved--;) all[moved].first->key = all[moved].second;
    return PyLong_FromUnsignedLongLong(all[i].second.offset);
  }
  const Ref keys(PyList_New(size));
  for (Py_ssize_t i = 0; keys && i < size; ++i) {
    const Key& key = all[size_t(i)].second;
    PyList_SetItem(keys, i, Py_BuildValue("KKK", key.seed, key.stream, key.offset));
  }
  check_python();
  return Py_NewRef(keys);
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

template <PyObject* (*function)(PyObject* const*), Py_ssize_t arity>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != arity) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", arity);
  try {
    return function(args);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

template <PyObject* (*function)(PyObject* const*), Py_ssize_t arity>
PyMethodDef method(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(&guarded<function, arity>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    method<py_set_tables, 1>("set_tables"),
    method<py_operations, 0>("operations"),
    method<py_cpu_paths, 0>("cpu_paths"),
    method<py_cpu_fill, 7>("cpu_fill"),
    method<py_cuda_launch, 7>("cuda_launch"),
    method<py_configure, 1>("configure"),
    method<py_shortcut, 9>("shortcut"),
    method<py_fill_kernel, 4>("fill_kernel"),
    method<py_randperm_kernel, 2>("randperm_kernel"),
    method<py_plain_key, 0>("plain_key"),
    method<py_key_is_plain, 0>("key_is_plain"),
    method<py_take, 2>("take"),
    method<py_replay, 10>("replay"),
    method<py_argsort, 3>("argsort"),
    method<py_rows<first_refused>, 7>("first_refused"),
    method<py_rows<winners>, 7>("winners"),
    method<py_rows<choose>, 7>("choose"),
    method<py_small_rows, 3>("small_rows"),
    method<py_exactly, 2>("exactly"),
    method<py_advise_huge_pages, 2>("advise_huge_pages"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "fastnoise._C", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastnoise

PyMODINIT_FUNC PyInit__C() { return PyModuleDef_Init(&fastnoise::definition); }

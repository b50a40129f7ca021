#include "jobs.h"

#include "../cpu/threads.h"
#include "../cuda/launch.h"

namespace fastnoise {
namespace {

// The arguments of a Kernel: the job's tuple, then seed, stream, offset and keys.
class KernelArguments {
 public:
  explicit KernelArguments(PyObject* const* args) {
    PyObject* tuple = args[0];  // (op, dtype, constants, spans, dims, run, operands, row)
    require(PyTuple_Size(tuple) == 8, "a job has eight fields");
    const u64 op = item(tuple, 0), dtype = item(tuple, 1);
    require(op < kTraits.size() && dtype < kDtypeCount && kTraits[op].dtypes >> dtype & 1,
            "no such kernel");
    job.op = u32(op), job.dtype = Dtype(dtype), job.row = item(tuple, 7);
    draw = {{integer(args[1]), integer(args[2]), integer(args[3])}, integer(args[4]), {}};
    if (!read_constants(PyTuple_GetItem(tuple, 2), job.op, job.dtype, draw)) throw PythonError();
    read_spans(PyTuple_GetItem(tuple, 3));
    read_view(tuple);
    require(job.view.ndim || kTraits[op].dense, "this operation takes only views");
    require(!kTraits[op].sums || terms_of(draw), "a sum needs a table of terms");
    require(!kTraits[op].inputs || (job.view.operands[0] && job.span_count == 1),
            "it needs an input, and one span");
  }

  Job job;
  Draw draw;

 private:
  void read_spans(PyObject* tuple) {
    const Py_ssize_t size = PyTuple_Size(tuple);
    require(size > 0 && size % 3 == 0, "spans come as address, start and count");
    job.count = 0;
    for (Py_ssize_t i = 0; i < size; i += 3) {
      const Span& span = spans_.add() = {item(tuple, i), item(tuple, i + 1), item(tuple, i + 2)};
      require(span.count > 0, "a span is empty");
      job.count += span.count;
    }
    job.spans = spans_.begin(), job.span_count = spans_.size();
  }

  void read_view(PyObject* tuple) {
    PyObject* dims = PyTuple_GetItem(tuple, 4);
    View& view = job.view;
    view.address = spans_[0].address, view.start = spans_[0].start;
    view.ndim = i32(PyTuple_Size(dims)), view.run = i32(item(tuple, 5));
    PyObject* operands = PyTuple_GetItem(tuple, 6);
    require(PyTuple_Size(operands) == kMostOperands, "a job has two addresses of operands");
    view.operands[0] = item(operands, 0), view.operands[1] = item(operands, 1);
    if (view.ndim == 0) return;
    require(view.ndim <= kMaxDims && view.run >= 0 && view.run < view.ndim &&
                job.count <= kMaxViewElements,
            "a view is out of range");
    for (int d = 0; d < view.ndim; ++d) {
      PyObject* dim = PyTuple_GetItem(dims, d);
      require(PyTuple_Size(dim) == 6, "a dimension has six fields");
      view.dims[d] = {item(dim, 0),
                      {item(dim, 1), item(dim, 2), item(dim, 3), {item(dim, 4), item(dim, 5)}}};
      require(draw.keys || !view.dims[d].steps.key, "a key for each row needs a table of keys");
    }
  }

  Few<Span> spans_;
};

// Adds what a kernel reads from the Draw although it belongs to the job.
void complete(Draw& draw, const Job& job) {
  if (draw.keys) draw.keys += job.row * sizeof(Key);
  const View& view = job.view;
  if (!view.ndim && kTraits[job.op].inputs) draw.to_input = view.operands[0] - view.address;
}

PyObject* constants_tuple(const Job& job, const Draw& draw) {
  const Traits& traits = kTraits[job.op];
  const IeeeMode mode;
  return make_tuple(kConstants, [&](size_t k) {
    if (k < traits.integers) return PyLong_FromUnsignedLongLong(draw.integers[k]);
    k -= traits.integers;
    return PyFloat_FromDouble(traits.working(job.dtype) == kFloat64 ? draw.f64[k] : draw.f32[k]);
  });
}

// `loaded` holds the arguments of `cuda_kernel`. False after an error.
bool launch_on_cuda(PyObject* loaded, const Job& job, Draw& draw) {
  const auto argument = [loaded](int index) { return PyTuple_GetItem(loaded, index); };
  const Ref handle(PyObject_CallFunctionObjArgs(argument(1), argument(2), nullptr));
  void* const stream = handle ? PyLong_AsVoidPtr(handle) : nullptr;
  if (PyErr_Occurred()) return false;
  CudaKernel kernel;
  memcpy(&kernel, PyBytes_AsString(argument(0)), sizeof kernel);
  complete(draw, job);
  int result;
  {
    const WithoutGil released(true);  // A launch waits when the device's queue is full.
    result = job.view.ndim ? launch(kernel, stream, draw, job.view)
                           : launch(kernel, stream, job.dtype, draw, job.spans, job.span_count);
  }
  return !result || Ref(PyObject_CallFunction(argument(3), "si", "cuLaunchKernel", result));
}

PyObject* call_cuda_kernel(PyObject* loaded, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 5, "a kernel takes a job, a seed, a stream, an offset and keys");
    KernelArguments given(args);
    return launch_on_cuda(loaded, given.job, given.draw) ? Py_NewRef(Py_None) : nullptr;
  });
}

}  // namespace

bool read_constants(PyObject* tuple, u32 op, Dtype dtype, Draw& draw) {
  const Traits& traits = kTraits[op];
  const Py_ssize_t rounded = PyTuple_Size(tuple) - Py_ssize_t(traits.integers);
  if (rounded < 0 || rounded > kConstants) {
    return PyErr_SetString(PyExc_ValueError, "too few or too many constants"), false;
  }
  for (u32 k = 0; k < traits.integers; ++k) draw.integers[k] = item(tuple, k);
  const IeeeMode mode;
  for (int k = 0; k < rounded; ++k) {
    const double value = PyFloat_AsDouble(PyTuple_GetItem(tuple, traits.integers + k));
    draw.set(traits.working(dtype), k, value);
  }
  return !PyErr_Occurred();
}

PyObject* job_tuple(const Job& job, PyObject* constants) {
  const View& view = job.view;
  const Span whole{view.address, view.start, job.count};
  const Ref spans(make_tuple(view.ndim ? 3 : 3 * job.span_count, [&](size_t i) {
    const Span& span = view.ndim ? whole : job.spans[i / 3];
    const u64 words[] = {span.address, span.start, span.count};
    return PyLong_FromUnsignedLongLong(words[i % 3]);
  }));
  const Ref dims(make_tuple(size_t(view.ndim), [&](size_t d) {
    const Steps& s = view.dims[d].steps;
    return Py_BuildValue("KKKKKK", view.dims[d].size, s.out, s.position, s.key, s.operands[0],
                         s.operands[1]);
  }));
  return Py_BuildValue("IiOOOi(KK)K", job.op, job.dtype, constants, spans.get(), dims.get(),
                       view.run, view.operands[0], view.operands[1], job.row);
}

const Path& path_at(PyObject* index) {
  const Path* const* path = paths();
  for (u64 skip = integer(index); skip && *path; --skip) ++path;
  require(*path != nullptr, "no such CPU path");
  return **path;
}

void run_on_cpu(const Path& path, const Job& job, Draw& draw, int threads) {
  complete(draw, job);
  const WithoutGil released(job.count >= kSerialElements);
  if (job.view.ndim) fill(path, job.op, job.dtype, draw, job.view, threads);
  else fill(path, job.op, job.dtype, draw, job.spans, job.span_count, threads);
}

bool run_kernel(PyObject* kernel, const Job& job, Draw& draw) {
  if (PyCFunction_Check(kernel) && PyCFunction_GetFunction(kernel) == erased(call_cuda_kernel)) {
    return launch_on_cuda(PyCFunction_GetSelf(kernel), job, draw);
  }
  const Ref tuple(job_tuple(job, Ref(constants_tuple(job, draw))));
  return Ref(PyObject_CallFunction(kernel, "OKKKK", tuple.get(), draw.key.seed, draw.key.stream,
                                   draw.key.offset, draw.keys));
}

PyObject* py_cpu_fill(PyObject* const* args) {
  const Path& path = path_at(args[0]);
  const int threads = int(integer(args[1]));
  KernelArguments given(args + 2);
  run_on_cpu(path, given.job, given.draw, threads);
  return Py_NewRef(Py_None);
}

PyObject* py_cuda_launch(PyObject* const* args) {
  CudaKernel kernel;
  require(PyBytes_Size(args[0]) == sizeof kernel, "wrong number of bytes");
  memcpy(&kernel, PyBytes_AsString(args[0]), sizeof kernel);
  void* const stream = PyLong_AsVoidPtr(args[1]);
  const u64 blocks = integer(args[2]), threads = integer(args[3]);
  char* const params = PyBytes_AsString(args[4]);
  require(blocks >> 31 == 0 && threads <= 1024, "the grid is too large");
  int result;
  {
    const WithoutGil released(true);
    result = launch(kernel, stream, u32(blocks), u32(threads), params);
  }
  return PyLong_FromLong(result);
}

PyObject* py_cuda_kernel(PyObject* const* args) {
  static PyMethodDef kernel{"kernel", erased(call_cuda_kernel), METH_FASTCALL, nullptr};
  require(PyBytes_Size(args[0]) == sizeof(CudaKernel), "wrong number of bytes");
  const Ref loaded(PyTuple_Pack(4, args[0], args[1], args[2], args[3]));
  return loaded ? PyCFunction_New(&kernel, loaded) : nullptr;
}

}  // namespace fastnoise

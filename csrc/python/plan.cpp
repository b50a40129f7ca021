// Python's way into the planner, for the draws that the shortcut declines.
#include <deque>

#include "jobs.h"

namespace fastnoise {
namespace {

// Keeps the sizes, strides and operands that Layouts and Windows point to.
class Reader {
 public:
  const i64* integers(PyObject* tuple, Py_ssize_t count) {
    require(PyTuple_Size(tuple) == count, "sizes and strides must be tuples of one length");
    std::vector<i64>& values = integers_.emplace_back(count);
    for (Py_ssize_t i = 0; i < count; ++i) values[size_t(i)] = i64(item(tuple, i));
    check_python();
    return values.data();
  }

  Layout shape(PyObject* sizes, PyObject* strides) {
    const Py_ssize_t ndim = PyTuple_Size(sizes);
    return {0, 0, kCpu, int(ndim), integers(sizes, ndim), integers(strides, ndim)};
  }

  const Layout* layout(PyObject* tuple) {
    u64 address;
    int type, device;
    PyObject *sizes, *strides;
    if (!PyArg_ParseTuple(tuple, "KiiOO", &address, &type, &device, &sizes, &strides)) {
      throw PythonError();
    }
    require(type >= 0 && type < kTypeCount, "no such dtype");
    Layout& layout = layouts_.emplace_back(shape(sizes, strides));
    layout.address = address, layout.type = type, layout.device = device;
    layout.measure();
    require(layout.count > 0, "a tensor is empty");
    return &layout;
  }

  // From the fields of a Window, after its constants.
  Window window(PyObject* tuple, const Traits& traits) {
    require(PyTuple_Size(tuple) == 5 + traits.operand_count(), "a window has the wrong length");
    Window window{*layout(PyTuple_GetItem(tuple, 1)), item(tuple, 2), item(tuple, 3)};
    require(traits.dtypes >> traits.kernel_dtype(window.out.dtype()) & 1, "no such kernel");
    if (PyObject* strides = PyTuple_GetItem(tuple, 4); strides != Py_None) {
      require(PyTuple_Size(strides) == 2, "a numbering is two tuples of strides");
      window.position_strides = integers(PyTuple_GetItem(strides, 0), window.out.ndim);
      window.key_strides = integers(PyTuple_GetItem(strides, 1), window.out.ndim);
    }
    for (int k = 0; k < traits.operand_count(); ++k) {
      PyObject* operand = PyTuple_GetItem(tuple, 5 + k);
      window.operands[k] = operand == Py_None ? nullptr : layout(operand);
    }
    return window;
  }

 private:
  std::deque<std::vector<i64>> integers_;
  std::deque<Layout> layouts_;
};

u32 operation(PyObject* code) {
  const u64 op = integer(code);
  require(op < kTraits.size(), "no such operation");
  return u32(op);
}

}  // namespace

PyObject* py_plan(PyObject* const* args) {
  const Options options{operation(args[0]), args[1] == Py_True, integer(args[2]), integer(args[3])};
  PyObject* const given = args[4];
  require(options.most_in_view && PyTuple_Check(given), "the windows must be a tuple");
  Reader reader;
  std::vector<Window> windows;
  for (Py_ssize_t i = 0; i < PyTuple_Size(given); ++i) {
    windows.push_back(reader.window(PyTuple_GetItem(given, i), kTraits[options.op]));
  }
  Plan plan;
  if (const Reason reason = plan.make(options, windows.data(), windows.size())) {
    return PyLong_FromLong(reason);
  }
  return make_tuple(plan.jobs.size(), [&](size_t j) {
    const Py_ssize_t index = plan.jobs[j].window - windows.data();
    PyObject* constants = PyTuple_GetItem(PyTuple_GetItem(given, index), 0);
    return Py_BuildValue("nN", index, job_tuple(plan.jobs[j], constants));
  });
}

PyObject* py_is_backed(PyObject* const* args) {
  Reader reader;
  Layout layout = reader.shape(args[1], args[2]);
  layout.address = integer(args[0]);
  layout.measure(integer(args[3]));
  const bool backed = layout.is_backed(integer(args[4]), integer(args[5]));
  check_python();
  return PyBool_FromLong(backed);
}

PyObject* py_shares_memory(PyObject* const* args) {
  Reader reader;
  const Layout layout = reader.shape(args[0], args[1]);
  std::vector<Dim> dims;
  for (int d = 0; d < layout.ndim; ++d) {
    if (layout.sizes[d] > 1) dims.push_back({u64(layout.sizes[d]), {u64(layout.strides[d])}});
  }
  sort_by_stride(dims.data(), int(dims.size()));
  return PyBool_FromLong(shares_memory(dims.data(), int(dims.size())));
}

PyObject* py_normal_constants(PyObject* const* args) {
  const Traits& traits = kTraits[operation(args[0])];
  const u64 type = integer(args[1]);
  const double sigma = PyFloat_AsDouble(args[2]), second = PyFloat_AsDouble(args[3]);
  require(traits.is_normal && type < kTypeCount, "no such normal draw");
  double constants[2];
  const IeeeMode mode;
  const Dtype working = traits.working(kTypes[type].dtype);
  normal_constants(traits, working, kTypes[type].parts == 2, sigma, second, constants);
  return Py_BuildValue("dd", constants[Normal::kScale], constants[Normal::kShift]);
}

}  // namespace fastnoise

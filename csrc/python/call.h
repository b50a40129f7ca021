// The shortcut: an eager draw on plain tensors, with no Python in between. For a small tensor,
// Python's checks would cost far more than the noise. It declines whatever is unusual or wrong,
// having changed nothing, and fastnoise/_engine/fill.py then does the draw or explains the error.
#pragma once

#include <optional>

#include "../cpu/threads.h"
#include "keys.h"
#include "prepared.h"

namespace fastnoise {
namespace {

CachedObject small("small"), threads("threads");
CachedObject forced("forced"), chosen_paths("chosen_paths"), chosen("chosen");

// The bits of floats that are not negative are in the order of their values.
template <class Bits, class Real>
bool bits_are_at_most(const Layout& tensor, Real highest) {
  int bad = 0;
  for (u64 i = 0; i < tensor.reach; ++i) {
    Bits bits;
    memcpy(&bits, reinterpret_cast<const Bits*>(tensor.address) + i, sizeof bits);
    bad |= bits > bit_cast<Bits>(highest);
  }
  return !bad;
}

template <class Real>
bool are_integral(const Layout& tensor) {
  constexpr Real kLeastWhole = Real(1ull << Format<Real>::kMantissa);  // Adding it rounds.
  int bad = 0;
  for (u64 i = 0; i < tensor.reach; ++i) {
    Real x;
    memcpy(&x, reinterpret_cast<const Real*>(tensor.address) + i, sizeof x);
    bad |= (x < kLeastWhole) & ((x + kLeastWhole) - kLeastWhole != x);
  }
  return !bad;
}

// Whether a tensor on the CPU is quickly seen to be finite, from 0 to `highest`, and if asked
// for, integral.
bool is_within(const Layout& tensor, double highest, bool integral) {
  if (tensor.reach > 2 * tensor.count) return false;
  if (tensor.type == kFloat64) {
    return bits_are_at_most<u64>(tensor, std::min(highest, DBL_MAX)) &&
           (!integral || are_integral<double>(tensor));
  }
  return tensor.type == kFloat32 &&
         bits_are_at_most<u32>(tensor, float(std::min<double>(highest, FLT_MAX))) &&
         (!integral || are_integral<float>(tensor));
}

// A plan, and a kernel for each of its jobs.
class Launches {
 public:
  Plan plan;

  Launches() {}  // The default one would have std::optional clear all of it.

  // Only a kernel that Python has already chosen and checked will do.
  bool prepare(const Options& options, const Window* windows, size_t count) {
    if (plan.make(options, windows, count)) return false;
    const Ref name = forced();
    const int device = windows->out.device;
    if (!name) return false;
    if (u64 index; device == kCpu && read(PyDict_GetItemWithError(chosen_paths, name), index)) {
      return path_ = paths()[index], true;
    }
    PyObject* const by_number = PyDict_GetItemWithError(chosen, name);
    for (const Job& job : plan.jobs) {  // The number is that of `_backends.number`.
      const Ref number(PyLong_FromLong((device + 1) << 16 | job.op << 8 | job.dtype << 1 |
                                       (job.view.ndim != 0)));
      PyObject* kernel = by_number && number ? PyDict_GetItemWithError(by_number, number) : nullptr;
      if (!kernels_.hold(Py_XNewRef(kernel))) return false;
    }
    return true;
  }

  // `draw_of(job)` gives a job's key and constants. False after an error.
  template <class DrawOf>
  bool run(int threads, DrawOf draw_of) const {
    for (size_t j = 0; j < plan.jobs.size(); ++j) {
      const Job& job = plan.jobs[j];
      if (path_) run_on_cpu(*path_, job, draw_of(job), threads);
      else if (!run_kernel(kernels_[j], job, draw_of(job))) return false;
    }
    return true;
  }

 private:
  const Path* path_ = nullptr;  // Null where `kernels_` do the work.
  Refs kernels_;
};

// One call of `_engine.fill.fill`, whose arguments it takes.
class Call {
 public:
  explicit Call(PyObject* const* args)
      : target_(args[0]), operation_(args[1]), arguments_(args[2]), formula_(args[5]),
        kept_(args[6]), is_new_(yes(args[4])), keys_(args[3]) {}

  // Checks and plans the draw. It changes nothing.
  bool accept() {
    if (!(exchange && is_eager() && (is_new_ || has_no_duals()) && keys_.read() && read_targets() &&
          read_operands() && keys_.serves(count_, device()))) {
      return false;
    }
    const Options options{prepared_[0].op, keys_.rows != 0,
                          device() == kCpu ? 0 : PyLong_AsSize_t(small)};
    if (!launches_.prepare(options, windows_.begin(), windows_.size())) return false;
    if (formula_ == Py_None) return true;
    bare_ = windows_[0];
    bare_.operands[0] = bare_.operands[1] = nullptr;
    return windows_.size() == 1 && bare_.out.contiguous &&
           unscaled_.emplace().prepare(options, &bare_, 1);
  }

  // Takes the key and writes. Null after an error.
  PyObject* run() {
    if (elements_ >= kSerialElements && !read(threads(), threads_)) return nullptr;
    if (!keys_.take(count_, device(), kept_)) return nullptr;
    const Layout& first = windows_[0].out;
    if (is_new_ && device() == kCpu) advise_huge_pages(first.address, first.end() - first.address);
    if (formula_ != Py_None) return run_with_formula();
    for (size_t t = 0; !is_new_ && t < tensors_.size(); ++t) {
      if (!tensors_[t].bump_version()) return nullptr;
    }
    return write() && trace() ? Py_NewRef(target_) : nullptr;
  }

 private:
  int device() const { return windows_[0].out.device; }

  Prepared* prepared_for(int type) const {
    for (Prepared& prepared : prepared_) {
      if (prepared.type == type) return &prepared;
    }
    return nullptr;
  }

  // One tensor, or a list of them on one device.
  bool read_targets() {
    const bool is_list = PyList_CheckExact(target_) || PyTuple_CheckExact(target_);
    if (is_new_ || !is_list) return read_target(target_);
    PyObject* const targets = held_.hold(PySequence_Tuple(target_));
    const Py_ssize_t size = targets ? PyTuple_Size(targets) : 0;
    windows_.reserve(size_t(size)), tensors_.reserve(size_t(size));
    for (Py_ssize_t t = 0; t < size; ++t) {
      if (!read_target(PyTuple_GetItem(targets, t))) return false;
    }
    return size;
  }

  bool read_target(PyObject* object) {
    Window& window = windows_.add();
    Tensor& tensor = tensors_.add();
    const Layout& out = window.out;
    if (!(tensor.read(object, window.out) && (is_new_ || tensor.is_writable()))) return false;
    if (out.device != device() || (keys_.rows && !(out.ndim && u64(out.sizes[0]) == keys_.rows))) {
      return false;
    }
    window.start = keys_.start + count_, window.row = 0, window.key_strides = nullptr;
    window.operands[0] = window.operands[1] = nullptr;
    if (keys_.is_numbered && (window.start || !read_numbering(object, window))) return false;
    count_ += keys_.rows > 1 ? out.positions() / keys_.rows : out.positions();
    elements_ += out.positions();
    return prepared_for(out.type) || prepared_.add().find(operation_, arguments_, out.type);
  }

  // Only for a draw's first tensor.
  bool read_numbering(PyObject* object, Window& window) {
    const Ref both(keys_.numbering_of(object));
    if (!both || both == Py_None || window.out.ndim > kMostDims) return false;
    for (int k = 0; k < 2; ++k) {
      for (int d = 0; d < window.out.ndim; ++d) {
        numbering_[k][d] = PyLong_AsLongLong(PyTuple_GetItem(PyTuple_GetItem(both, k), d));
      }
    }
    window.position_strides = numbering_[0], window.key_strides = numbering_[1];
    return !PyErr_Occurred();
  }

  // Inputs are the last arguments. Other operands are the first, and each may be a number instead.
  bool read_operands() {
    const Traits& traits = kTraits[prepared_[0].op];
    const int count = traits.operand_count(), has_terms = prepared_[0].has_terms;
    const Py_ssize_t first = traits.inputs ? PyTuple_Size(arguments_) - count - has_terms : 0;
    if (has_terms && !read_terms(PyTuple_GetItem(arguments_, first + count))) return false;
    for (int k = 0; k < count; ++k) {
      PyObject* value = PyTuple_GetItem(arguments_, first + k);
      if (!traits.inputs && (PyFloat_CheckExact(value) || PyLong_CheckExact(value))) continue;
      if (!(PyList_CheckExact(value) ? read_listed(k, value)
                                     : read_operand(k, value, operands_[k], windows_.begin(),
                                                    windows_.end()))) {
        return false;
      }
    }
    return true;
  }

  bool read_terms(PyObject* table) {
    Layout t;
    if (!(Tensor().read(table, t) && t.type == kInt64 && t.device == device() && t.contiguous &&
          t.ndim == 2 && t.sizes[1] == 2)) {
      return false;
    }
    for (Prepared& prepared : prepared_) {
      prepared.draw.integers[Sum::kTerms] = t.address;
      prepared.draw.integers[Sum::kCount] = u64(t.sizes[0] - 1);
    }
    return true;
  }

  // An input for each target.
  bool read_listed(int k, PyObject* list) {
    PyObject* const inputs = held_.hold(PySequence_Tuple(list));
    if (!(inputs && kTraits[prepared_[0].op].inputs)) return false;
    if (size_t(PyTuple_Size(inputs)) != windows_.size()) return false;
    listed_.reserve(windows_.size());
    for (Window& window : windows_) {
      PyObject* const input = PyTuple_GetItem(inputs, &window - windows_.begin());
      if (!read_operand(k, input, listed_.add(), &window, &window + 1)) return false;
    }
    return true;
  }

  // For the windows from `first` to `end`.
  bool read_operand(int k, PyObject* object, Layout& operand, Window* first, Window* end) {
    static Attribute to_float{"float"};
    const Prepared& prepared = prepared_[0];
    const Traits& traits = kTraits[prepared.op];
    Tensor tensor;
    if (!tensor.read(object, operand)) return false;
    if (!prepared.detaches_operands && !tensor.is_untracked()) return false;
    if (operand.type < kFloat32 && traits.operand_type(prepared.dtype(), k) >= kFloat32) {
      PyObject* const widened = held_.hold(Py_XNewRef(to_float.call(object)));
      if (!(widened && describe(widened, operand))) return false;
    }
    // Values are checked only on the CPU, since looking at a GPU's would make the host wait.
    if (prepared.highest[k] >= 0 && operand.device == kCpu &&
        !is_within(operand, prepared.highest[k], k == 0 && prepared.integral)) {
      return false;
    }
    const bool is_readable = operand.device == kCpu && operand.type <= kFloat64;
    if (prepared.is_scaled_here() && is_readable && operand.reach == 1) return fold(k, operand);
    for (; first < end; ++first) first->operands[k] = &operand;
    return true;
  }

  // A sigma or a mean that is one value on the host becomes part of the constants, with the
  // rounding that a kernel would give it.
  bool fold(int k, const Layout& operand) {
    const auto fold_into = [&](auto& constant) {
      using Real = std::remove_reference_t<decltype(constant)>;
      const IeeeMode mode;
      const Real value = operand.type == kFloat32
                             ? Real(*reinterpret_cast<volatile float*>(operand.address))
                             : Real(*reinterpret_cast<volatile double*>(operand.address));
      const_cast<volatile Real&>(constant) = k == Normal::kScale ? constant * value : value;
      return isfinite(constant);
    };
    const auto fits = [&](const Window& window) { return operand.broadcasts_to(window.out); };
    return (!operand.ndim || device() == kCpu) &&
           std::all_of(windows_.begin(), windows_.end(), fits) &&
           std::all_of(prepared_.begin(), prepared_.end(), [&](Prepared& p) {
             return p.dtype() == kFloat64 ? fold_into(p.draw.f64[k]) : fold_into(p.draw.f32[k]);
           });
  }

  Draw& keyed(Prepared& prepared) const {
    prepared.draw.key = keys_.key, prepared.draw.keys = keys_.table;
    return prepared.draw;
  }

  bool write() const {
    return launches_.run(int(threads_), [this](const Job& job) -> Draw& {
      return keyed(*prepared_for(job.window->out.type));
    });
  }

  bool trace() {
    if (!keys_.is_traced()) return true;
    const Ref tracer(PySequence_GetItem(tracers, 0));
    return tracer && keys_.in_python() &&
           Ref(PyObject_CallFunctionObjArgs(tracer, target_, operation_, arguments_,
                                            keys_.in_python(), nullptr));
  }

  // Writes the unscaled values, lets autograd record the formula, and writes over its result.
  PyObject* run_with_formula() {
    Prepared standard = prepared_[0];
    standard.scale_by(1, 0);
    const auto standard_draw = [&](const Job&) -> Draw& { return keyed(standard); };
    if (!unscaled_->run(int(threads_), standard_draw)) return nullptr;
    const Ref result(PyObject_CallFunctionObjArgs(formula_, target_, nullptr));
    if (!result) return nullptr;
    const Layout& out = bare_.out;
    if (Layout r; describe(result, r) && r.contiguous && r.count == out.count &&
                  r.type == out.type && r.device == out.device) {
      launches_.plan.move_by(r.address - out.address);
      return write() && trace() ? Py_NewRef(result) : nullptr;
    }
    return PyErr_Format(PyExc_RuntimeError, "fastnoise cannot write its sample over %R",
                        Py_TYPE(result.get()));
  }

  PyObject *target_, *operation_, *arguments_, *formula_, *kept_;
  bool is_new_;
  Keys keys_;
  Refs held_;  // What the Layouts below point into.
  Few<Window> windows_;
  Few<Tensor> tensors_;
  Few<Prepared> prepared_;  // One for each dtype among the targets.
  Layout operands_[kMostOperands];
  Few<Layout> listed_;  // Only one operand may be a list.
  i64 numbering_[2][kMostDims];
  u64 count_ = 0;  // The positions that it takes from each key.
  u64 elements_ = 0, threads_ = 1;
  Launches launches_;
  // With a formula: the target without its operands, and the jobs that fill it.
  Window bare_;
  std::optional<Launches> unscaled_;
};

}  // namespace
}  // namespace fastnoise

// The commonest draws of every operation, with no Python in between: for a small tensor the checks
// cost more than the noise. It declines whatever is unusual or wrong, having changed nothing.
#pragma once

#include <float.h>

#include <algorithm>
#include <vector>

#include "../cpu/threads.h"
#include "prepared.h"
#include "twister.h"

namespace fastnoise {
namespace {

Known generator_type("Generator"), small("small"), threads("threads");
Known forced("forced"), cpu_paths("cpu_paths"), chosen("chosen"), capturing("capturing");
Known per_thread("per_thread"), tapes("tapes"), taken("taken"), from_torch("from_torch");
Known unchecked("unchecked");
Attribute block_generator{"generator"}, key_override{"override"};
Attribute generator_words{"_words"}, take{"_take"};
Twister twister;

// Whether nothing needs to see the next default key taken, or to take it from elsewhere.
bool key_is_plain() {
  return twister && !PyDict_Size(unchecked) && no(function_modes()) &&
         key_override(per_thread) == Py_None;
}

template <class Bits>
bool bits_are_at_most(u64 address, u64 count, Bits most) {
  int bad = 0;
  for (u64 i = 0; i < count; ++i) {
    Bits bits;
    memcpy(&bits, reinterpret_cast<const Bits*>(address) + i, sizeof bits);
    bad |= bits > most;
  }
  return !bad;
}

// Whether a float32 or float64 tensor is quickly seen to lie between 0 and a greatest value.
bool is_within(const Layout& p, float most32, double most64) {
  return p.reach <= 2 * p.count &&
         (p.dtype == kFloat32 ? bits_are_at_most(p.address, p.reach, bit_cast<u32>(most32))
                              : bits_are_at_most(p.address, p.reach, bit_cast<u64>(most64)));
}

// One call of `_engine.fill.fill`.
class Call {
 public:
  explicit Call(PyObject* const* args)
      : target_(args[0]), operation_(args[1]), arguments_(args[2]), generator_(args[3]),
        seed_(args[4]), offset_(args[5]), formula_(args[7]), kept_(args[8]),
        is_new_(yes(args[6])) {}

  bool accept() {
    if (!(exchange && is_eager() && (is_new_ || has_no_duals()) && read_targets() &&
          job_.find(operation_, arguments_, out_.type))) {
      return false;
    }
    view_.ndim = 0, view_.scales = view_.shifts = 0;
    dtype_ = Dtype(job_.dtype);
    const Traits& traits = kTraits[job_.op];
    const Py_ssize_t count = PyTuple_Size(arguments_);
    if (traits.input && !read_input(PyTuple_GetItem(arguments_, count - 1))) return false;
    for (int k = 0; !traits.input && k < std::min<Py_ssize_t>(count, 2); ++k) {
      PyObject* value = PyTuple_GetItem(arguments_, k);
      if (!(PyFloat_CheckExact(value) || PyLong_CheckExact(value) || read_parameter(k, value))) {
        return false;
      }
    }
    const bool lone = out_.device != kCpu && many_.empty() && count_ < PyLong_AsSize_t(small);
    const bool strided = lone || !out_.contiguous || view_.scales || (view_.shifts && !alongside_);
    return (!strided || make_view()) && find_kernel(strided) && read_key_arguments();
  }

  bool is_on_cpu() const { return path_; }

  PyObject* run() {
    if (count_ >= kSerialElements && !read(threads(), threads_)) return nullptr;
    if (seed_ == Py_None && !take_key()) return nullptr;
    if (const Key& key = job_.draw.key; kept_ != Py_None) {
      const Ref words(Py_BuildValue("KKK", key.seed, key.stream, key.offset));
      if (!words || PyList_Append(kept_, words)) return nullptr;
    }
    if (is_new_ && out_.device == kCpu) advise_huge_pages(out_.address, out_.end() - out_.address);
    if (formula_ != Py_None) return run_with_formula();
    if (!is_new_) Layout::bump_version(out_.own);
    for (void* own : others_) Layout::bump_version(own);
    return write(job_.draw, view_) ? Py_NewRef(target_) : nullptr;
  }

 private:
  // One tensor, or a list of contiguous ones that have one dtype and device and do not overlap.
  bool read_targets() {
    const bool is_list = PyList_CheckExact(target_) || PyTuple_CheckExact(target_);
    if (is_new_ || !is_list) return read_target(target_);
    if (!targets_.hold(PySequence_Tuple(target_))) return false;
    const Py_ssize_t size = PyTuple_Size(targets_);
    if (!(size && read_target(PyTuple_GetItem(targets_, 0)))) return false;
    if (size == 1) return true;
    const Layout first = out_;
    for (Py_ssize_t t = 1;; ++t) {
      if (!out_.contiguous || out_.type != first.type || out_.device != first.device) return false;
      many_.push_back(span_);
      if (t == size) break;
      others_.push_back(out_.own);
      if (!read_target(PyTuple_GetItem(targets_, t))) return false;
    }
    // The order of spans matters to nothing else, so they are left sorted.
    std::sort(many_.begin(), many_.end(), [](auto& a, auto& b) { return a.address < b.address; });
    return many_.end() == std::adjacent_find(many_.begin(), many_.end(), [&](auto& a, auto& b) {
             return a.address + a.count * element_bytes(out_.dtype) > b.address;
           });
  }

  bool read_target(PyObject* tensor) {
    if (!(out_.read(tensor) && (is_new_ || (out_.is_backed(tensor) && out_.is_writable(tensor))))) {
      return false;
    }
    span_ = {out_.address, count_, out_.count};
    count_ += out_.count;
    return true;
  }

  // Sets steps_[k], if a tensor broadcasts to the output.
  bool broadcasts(int k, const Layout& p) {
    const int lead = out_.ndim - p.ndim;
    for (int d = 0; lead >= 0 && d < out_.ndim; ++d) {
      if (d >= lead && p.sizes[d - lead] != 1 && p.sizes[d - lead] != out_.sizes[d]) return false;
      steps_[k][d] = d < lead ? 0 : p.strides[d - lead];
    }
    return lead >= 0;
  }

  bool is_apart(const Layout& p) const {
    return p.end() <= out_.address || out_.end() <= p.address;
  }

  // If it has a 16-bit float type, `p` becomes that of a float32 copy.
  bool widen(int k, PyObject* tensor, Layout& p) {
    if (p.dtype >= kFloat32) return true;
    return widened_[k].hold(PyObject_CallMethod(tensor, "float", nullptr)) && p.read(widened_[k]);
  }

  // Unless it is trusted, an input holds probabilities.
  bool read_input(PyObject* tensor) {
    const Traits& traits = kTraits[job_.op];
    Layout p;
    const Dtype wanted = traits.shift_type(dtype_);
    if (!(p.read(tensor) && p.is_backed(tensor) && (wanted != kFloat32 || widen(1, tensor, p)) &&
          p.type == wanted && p.device == out_.device && many_.empty() && broadcasts(1, p))) {
      return false;
    }
    if (!(job_.trusted || (p.is_untracked() && (p.device != kCpu || is_within(p, 1, 1))))) {
      return false;
    }
    const bool alike = element_bytes(p.dtype) == element_bytes(dtype_) &&
                       std::equal(out_.strides, out_.strides + out_.ndim, steps_[1]);
    view_.shifts = p.address;
    job_.draw.to_input = p.address - out_.address;
    alongside_ = traits.dense && alike && job_.draw.to_input % 16 == 0;
    return is_apart(p) || (alike && p.address == out_.address);
  }

  // Argument k is a tensor: of scales if k is 0, and of shifts if it is 1.
  bool read_parameter(int k, PyObject* tensor) {
    Layout p;
    if (!(p.read(tensor) && p.is_backed(tensor) && (job_.trusted || p.is_untracked()))) {
      return false;
    }
    if (!widen(k, tensor, p)) return false;
    if (p.dtype > kFloat64 || (p.ndim && (p.device != out_.device || !many_.empty())) ||
        !broadcasts(k, p)) {
      return false;
    }
    // The values are checked only on the CPU, as in Python.
    if (k == 0 && !job_.trusted && p.device == kCpu && !is_within(p, FLT_MAX, DBL_MAX)) {
      return false;
    }
    if (p.reach == 1 && p.device == kCpu) {
      const IeeeMode mode;
      return out_.dtype == kFloat64 ? fold(job_.draw.f64[k], k, p) : fold(job_.draw.f32[k], k, p);
    }
    (k ? view_.shifts : view_.scales) = p.address;
    return p.dtype == std::max(out_.dtype, kFloat32) && p.device == out_.device && many_.empty() &&
           is_apart(p);
  }

  // A single value on the host becomes part of the constants, with the kernels' own rounding.
  template <class Real>
  static bool fold(Real& constant, int k, const Layout& p) {
    const Real value = p.dtype == kFloat32 ? Real(*reinterpret_cast<volatile float*>(p.address))
                                           : Real(*reinterpret_cast<volatile double*>(p.address));
    const_cast<volatile Real&>(constant) = k == kScale ? constant * value : value;
    return isfinite(constant);
  }

  // As `job.views`, for a view that needs no splitting. False if its elements might share memory.
  bool make_view() {
    Dim dims[kMostDims];
    int count = 0;
    u64 position = 1, reach = 1;
    for (int d = out_.ndim; d--; position *= out_.sizes[d]) {
      if (out_.sizes[d] == 1) continue;
      const u64 scale = view_.scales ? steps_[0][d] : 0, shift = view_.shifts ? steps_[1][d] : 0;
      dims[count++] = {out_.sizes[d], {out_.strides[d], position, 0, scale, shift}};
    }
    if (!count) dims[count++] = {1, {1, 1, 0, 0, 0}};
    std::sort(dims, dims + count, [](auto& a, auto& b) { return a.steps.out < b.steps.out; });
    view_.address = out_.address, view_.start = 0;
    for (const Dim* dim = dims; dim < dims + count; ++dim) {
      if (dim->steps.out < reach) return false;
      reach += (dim->size - 1) * dim->steps.out;
      Steps next{};  // Those of a dimension that continues the last.
      if (int d = view_.ndim; d--) advance(next, view_.dims[d].steps, view_.dims[d].size);
      if (!memcmp(&next, &dim->steps, sizeof next)) {
        view_.dims[view_.ndim - 1].size *= dim->size;
        continue;
      }
      if (view_.ndim == kMaxDims) return false;
      if (dim->steps.position == 1) view_.run = view_.ndim;
      view_.dims[view_.ndim++] = *dim;
    }
    return count_ <= kMaxViewElements;
  }

  // Only what the general way has already chosen and checked will do.
  bool find_kernel(bool strided) {
    const Ref name = forced();
    if (!name) return false;
    if (u64 index; out_.device == kCpu && read(PyDict_GetItemWithError(cpu_paths, name), index)) {
      return path_ = paths()[index], true;
    }
    const Ref device(out_.device == kCpu ? Py_NewRef(Py_None) : PyLong_FromLong(out_.device));
    const Ref key(Py_BuildValue("OOIii", name.get(), device.get(), job_.op, dtype_, strided));
    return key && kernel_.hold(Py_XNewRef(PyDict_GetItem(chosen, key))) &&
           (seed_ != Py_None || out_.device == kCpu ||
            no(Ref(PyObject_CallFunctionObjArgs(capturing, device.get(), nullptr))));
  }

  bool read_key_arguments() {
    Words given{};
    if (!(read(offset_, given.key.offset) && given.key.offset <= 1ull << 63)) return false;
    if (Key& key = job_.draw.key; generator_ == taken && PyTuple_CheckExact(seed_)) {
      return PyArg_ParseTuple(seed_, "KKK", &key.seed, &key.stream, &key.offset);
    }
    if (Layout table; generator_ == taken) {
      view_.start = span_.start += given.key.offset;
      for (Span& span : many_) span.start += given.key.offset;
      return table.read(seed_) && (job_.draw.keys = table.address) && table.type == kInt64 &&
             table.ndim == 1 && table.count == 3 && table.contiguous && table.device == out_.device;
    }
    if (seed_ != Py_None) {
      return generator_ == Py_None && read(seed_, given.key.seed) &&
             given.take(count_, job_.draw.key);
    }
    return !given.key.offset && (generator_ == Py_None ? block_generator(per_thread) == Py_None
                                                       : generator_type.is_type_of(generator_));
  }

  bool take_key() {
    Key& key = job_.draw.key;
    if (generator_ == Py_None) {
      if (key_is_plain()) return twister.take(key), true;
      const Ref given(PyErr_Occurred() ? nullptr : PyObject_CallNoArgs(from_torch));
      return given && PyArg_ParseTuple(given, "KKK", &key.seed, &key.stream, &key.offset);
    }
    // A checkpoint, or a backward pass that may be recomputing one, needs to see the draw.
    if (PySet_Size(tapes) == 0 && is_negative(backward_pass())) {
      Words* const words = words_of(generator_words(generator_));
      if (words && words->direct && words->take(count_, key)) return true;
    }
    const Ref count(PyErr_Occurred() ? nullptr : PyLong_FromUnsignedLongLong(count_));
    if (!count) return false;
    const Ref given(PyObject_CallMethodObjArgs(generator_, take.interned(), count.get(), nullptr));
    return given && PyArg_ParseTuple(given, "KKK", &key.seed, &key.stream, &key.offset);
  }

  PyObject* run_with_formula() {
    Draw unscaled{job_.draw.key, 0, {}};
    unscaled.set(kTraits[job_.op].working(dtype_), kScale, 1);
    View flat{out_.address, 0, 0, 0, !path_ && view_.ndim, 0, {{count_, {1, 1, 0, 0, 0}}}};
    if (!write(unscaled, flat)) return nullptr;
    const Ref result(PyObject_CallFunctionObjArgs(formula_, target_, nullptr));
    if (!result) return nullptr;
    if (Layout r; r.read(result) && r.contiguous && r.count == count_ && r.type == out_.type &&
                  r.device == out_.device) {
      span_.address = view_.address = r.address;
      return write(job_.draw, view_) ? Py_NewRef(result) : nullptr;
    }
    return PyErr_Format(PyExc_RuntimeError, "fastnoise cannot write its sample over %R",
                        Py_TYPE(result.get()));
  }

  // To the view, or if that has no dimensions to the spans.
  bool write(const Draw& draw, const View& view) {
    const Span* const spans = many_.empty() ? &span_ : many_.data();
    const size_t count = std::max<size_t>(many_.size(), 1);
    if (!path_) return launch(draw, view, spans, count);
    const WithoutGil released(count_ >= kSerialElements);
    if (view.ndim) fill(*path_, job_.op, dtype_, draw, view, int(threads_));
    else fill(*path_, job_.op, dtype_, draw, spans, count, int(threads_));
    return true;
  }

  // Calls a back end's kernel with a Job.
  bool launch(const Draw& draw, const View& view, const Span* spans, size_t count) {
    const auto tuple = [](size_t size, auto item) {
      PyObject* items = PyTuple_New(Py_ssize_t(size));
      for (size_t i = 0; items && i < size; ++i) PyTuple_SetItem(items, Py_ssize_t(i), item(i));
      return Ref(items);
    };
    const Traits& traits = kTraits[job_.op];
    const Ref constants = tuple(kConstants, [&](size_t k) {
      if (k < traits.integers) return PyLong_FromUnsignedLongLong(draw.integers[k]);
      const IeeeMode mode;
      k -= traits.integers;
      return PyFloat_FromDouble(traits.working(dtype_) == kFloat64 ? draw.f64[k] : draw.f32[k]);
    });
    const Ref words = tuple(3 * count, [&](size_t i) {
      const Span& span = spans[i / 3];
      return PyLong_FromUnsignedLongLong(i % 3 == 0 ? span.address
                                         : i % 3 == 1 ? span.start : span.count);
    });
    const Ref dims = tuple(size_t(view.ndim), [&](size_t d) {
      const Steps& s = view.dims[d].steps;
      return Py_BuildValue("KKKKKK", view.dims[d].size, s.out, s.position, s.key, s.scale, s.shift);
    });
    return !PyErr_Occurred() &&
           Ref(PyObject_CallFunction(kernel_, "(IiOOOiKKi)KKKK", job_.op, dtype_,
                                     constants.get(), words.get(), dims.get(),
                                     view.ndim ? view.run : 0, view.scales, view.shifts, 0,
                                     draw.key.seed, draw.key.stream, draw.key.offset, draw.keys));
  }

  PyObject *target_, *operation_, *arguments_, *generator_, *seed_, *offset_, *formula_, *kept_;
  bool is_new_, alongside_ = false;  // The latter: whether a span can have the input.
  Dtype dtype_;
  Ref targets_, widened_[2], kernel_;
  Layout out_;  // The last target's.
  Span span_;
  std::vector<Span> many_;  // Empty unless there are several targets.
  std::vector<void*> others_;  // The implementations of all but the last.
  u64 count_ = 0, threads_ = 1, steps_[2][kMostDims];
  View view_;
  Prepared job_;
  const Path* path_ = nullptr;  // Null where `kernel_` does the work.
};

}  // namespace
}  // namespace fastnoise

// Asks torch about its state and its tensors, through the objects and functions that Python hands
// over. Each question is false after an error, so a chain of them stops there.
#pragma once

#include "../plan/layout.h"
#include "api.h"

namespace fastnoise {
namespace {

// One of the Python objects that fastnoise/_engine/shortcut.py hands over, by its name there.
class CachedObject {
 public:
  explicit CachedObject(const char* name) : name_(name), next_(all_) { all_ = this; }
  operator PyObject*() const { return object_; }

  static bool configure(PyObject* objects) {
    for (CachedObject* k = all_; k; k = k->next_) {
      // Kept for the life of the process.
      if (!(k->object_ = PyMapping_GetItemString(objects, k->name_))) return false;
      k->get_ = descrgetfunc(PyType_GetSlot(Py_TYPE(k->object_), Py_tp_descr_get));
      k->flags_ = PyCFunction_Check(k->object_) ? PyCFunction_GetFlags(k->object_) : 0;
      if (!k->flags_) continue;
      k->function_ = PyCFunction_GetFunction(k->object_);
      k->self_ = PyCFunction_GetSelf(k->object_);
    }
    return true;
  }

  // Calls it. A C function is called directly, since Python's way in would double the cost.
  Ref operator()() const {
    using Fast = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
    const auto erased = reinterpret_cast<void (*)()>(function_);
    if (flags_ == METH_FASTCALL) return Ref(reinterpret_cast<Fast>(erased)(self_, nullptr, 0));
    return Ref(flags_ == METH_NOARGS ? function_(self_, nullptr) : PyObject_CallNoArgs(object_));
  }
  Ref operator()(PyObject* argument) const {
    if (flags_ == METH_O) return Ref(function_(self_, argument));
    return Ref(PyObject_CallFunctionObjArgs(object_, argument, nullptr));
  }
  Ref of(PyObject* self) const { return Ref(get_(object_, self, nullptr)); }  // For a property.
  bool is_type_of(PyObject* object) const {
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == object_;
  }

 private:
  static inline CachedObject* all_;
  const char* name_;
  CachedObject* next_;
  PyObject *object_, *self_;
  PyCFunction function_;
  descrgetfunc get_;
  int flags_;
};

// The name of an attribute or a method.
struct Attribute {
  const char* text;
  PyObject* name = nullptr;
  PyObject* interned() { return name ? name : name = PyUnicode_InternFromString(text); }
  Ref of(PyObject* object) { return Ref(PyObject_GetAttr(object, interned())); }
  Ref call(PyObject* object) {
    return Ref(PyObject_CallMethodObjArgs(object, interned(), nullptr));
  }
};

CachedObject tensor_type("Tensor"), parameter_type("Parameter"), dlpack("dlpack");
CachedObject dispatch_modes("dispatch_modes"), function_modes("function_modes");
CachedObject transformed("transformed"), jit_tracing("jit_tracing");
CachedObject forward_ad("forward_ad"), dual_level("dual_level"), backward_pass("backward_pass");
CachedObject grad_enabled("grad_enabled"), inference_mode("inference_mode");
CachedObject forward_grad_enabled("forward_grad_enabled"), saved_hooks("saved_hooks");
CachedObject implementation("implementation"), version("version");
CachedObject increment_version("increment_version");
CachedObject raw_stream("raw_stream"), current_device("current_device"), capturing("capturing");

// Functions that torch's library exports, as fastnoise/_torch/shortcut.py lists them. They are
// quicker than the Python methods, but are used only on the releases that have been tested.
// An at::Tensor is the address of its implementation.
bool has_exports;
struct {
  i32 (*storage_offset)(void* const* tensor, i64* elements);
  i32 (*storage_size)(void* const* tensor, i64* bytes);
  bool (*is_neg)(void* const* tensor);
  bool (*is_inference)(void* const* tensor);
  void (*bump_version)(void* const* tensor);
  bool (*requires_grad)(void* implementation);
  bool (*thread_includes)(u16 dispatch_key);
  void* const* (*jit_trace)();  // A shared_ptr, which starts with what it points to.
  size_t python, transforms[2];  // The dispatch keys of modes, and of torch.func.
} exports;

bool yes(PyObject* result) { return result == Py_True; }
bool no(PyObject* result) { return result == Py_False || (result && !PyObject_IsTrue(result)); }
bool is_negative(PyObject* result) { return result && PyLong_AsLong(result) < 0; }

bool read(PyObject* object, u64& value) {
  if (!object || !PyLong_CheckExact(object)) return false;
  // Where it is wide enough, the first is several times quicker.
  value = sizeof(long) == 8 ? PyLong_AsUnsignedLong(object) : PyLong_AsUnsignedLongLong(object);
  return value != ~0ull || !PyErr_Occurred();
}

// Whether nothing is tracing, transforming or watching torch's operations.
bool is_eager() {
  if (!has_exports) return no(dispatch_modes()) && no(jit_tracing()) && no(transformed());
  const auto is_on = [](size_t key) { return exports.thread_includes(u16(key)); };
  return (!is_on(exports.python) || no(dispatch_modes())) && !*exports.jit_trace() &&
         !is_on(exports.transforms[0]) && !is_on(exports.transforms[1]);
}

bool has_no_duals() { return is_negative(PyDict_GetItemWithError(forward_ad, dual_level)); }

// Whether it is quickly seen that no checkpoint is running or being recomputed. One kind saves
// tensors through hooks, and the other is an autograd.Function, inside which forward grad is off.
bool is_outside_checkpoints() {
  if (!is_negative(backward_pass())) return false;
  return yes(forward_grad_enabled()) ? saved_hooks(Py_True) == Py_None : yes(inference_mode());
}

bool is_current(int device) {
  u64 current;
  return !PyErr_Occurred() && read(current_device(), current) && current == u64(device);
}

// Whether it is quickly seen that no CUDA graph is capturing a device's current stream.
bool is_not_capturing(int device) {
  if (device == kCpu) return true;
  const Ref index(PyLong_FromLong(device));
  if (index && no(raw_stream(index))) return true;  // Nothing can capture the default stream.
  return is_current(device) && no(capturing());
}

// Version 1 of DLPack's tensor, and of its table of functions for exchanging them.
struct DlTensor {
  u64 data;
  i32 device_type, device_index, ndim;
  unsigned char type_code, bits;
  u16 lanes;
  const i64 *sizes, *strides;
  u64 byte_offset;
};
struct DlExchange {
  u32 major, minor;
  void* others[4];
  int (*describe)(PyObject*, DlTensor*);
};
const DlExchange* exchange;  // Null until the module is configured.

bool is_exact_tensor(PyObject* object) {
  return tensor_type.is_type_of(object) || parameter_type.is_type_of(object);
}

// False unless it is a plain tensor, aligned and not empty, on the CPU or on a "cuda" device.
bool describe(PyObject* tensor, Layout& layout) {
  constexpr int kDlCpu = 1, kDlCuda = 2, kDlRocm = 10;
  static constexpr u8 kCodeAndBits[kTypeCount][2] = {
      {2, 16}, {4, 16}, {2, 32}, {2, 64}, {0, 64}, {0, 32}, {0, 16}, {0, 8},
      {6, 8},  {1, 8},  {1, 16}, {1, 32}, {1, 64}, {5, 64}, {5, 128}};
  DlTensor t;
  if (!is_exact_tensor(tensor) || exchange->describe(tensor, &t)) return false;
  int type = 0;
  while (kCodeAndBits[type][0] != t.type_code || kCodeAndBits[type][1] != t.bits) {
    if (++type == kTypeCount) return false;
  }
  layout.address = t.data + t.byte_offset, layout.type = type;
  layout.device = t.device_type == kDlCpu ? kCpu : t.device_index;
  layout.ndim = t.ndim, layout.sizes = t.sizes, layout.strides = t.strides;
  layout.measure(t.bits / 8);
  return layout.count && layout.address && !(layout.address & (layout.item_bytes - 1)) &&
         (t.device_type == kDlCpu || t.device_type == kDlCuda || t.device_type == kDlRocm);
}

// What DLPack does not say of a tensor.
class Tensor {
 public:
  // False unless its values are the bytes at its address, and its storage still holds them all.
  bool read(PyObject* tensor, Layout& layout) {
    static Attribute is_conj{"is_conj"}, is_neg{"is_neg"}, storage_offset{"storage_offset"};
    static Attribute untyped_storage{"untyped_storage"}, nbytes{"nbytes"};
    object_ = tensor;
    if (!describe(tensor, layout) || (layout.parts() == 2 && !no(is_conj.call(tensor)))) {
      return false;
    }
    if (u64 offset, bytes; !has_exports) {
      if (!(no(is_neg.call(tensor)) && fastnoise::read(storage_offset.call(tensor), offset))) {
        return false;
      }
      const Ref storage = untyped_storage.call(tensor);
      return storage && fastnoise::read(nbytes.call(storage), bytes) &&
             layout.is_backed(offset, bytes);
    }
    u64 address;
    if (!fastnoise::read(implementation.of(tensor), address)) return false;
    own_ = reinterpret_cast<void*>(address);
    i64 offset, bytes;
    return !exports.is_neg(&own_) && !exports.storage_offset(&own_, &offset) &&
           !exports.storage_size(&own_, &bytes) && layout.is_backed(u64(offset), u64(bytes));
  }

  bool is_untracked() const {
    static Attribute requires_grad{"requires_grad"};
    if (has_exports ? !exports.requires_grad(own_) : no(requires_grad.of(object_))) return true;
    return !PyErr_Occurred() && no(grad_enabled());
  }

  // Outside inference mode a tensor needs a version. An inference tensor has none, even once an
  // ordinary tensor has been assigned to its `.data`.
  bool is_writable() const {
    if (!is_untracked()) return false;
    if (!has_exports) return yes(inference_mode()) || version.of(object_);
    return exports.is_inference(&own_) ? yes(inference_mode()) : !!version.of(object_);
  }

  // Call it only if `is_writable`: no C++ exception of torch's may pass through this code.
  bool bump_version() const {
    if (!has_exports) {
      const Ref tensors(PyTuple_Pack(1, object_));
      return tensors && increment_version(tensors);
    }
    if (!exports.is_inference(&own_)) exports.bump_version(&own_);
    return true;
  }

 private:
  PyObject* object_;
  void* own_;  // Its implementation, if `has_exports`.
};

}  // namespace
}  // namespace fastnoise

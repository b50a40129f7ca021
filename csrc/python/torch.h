// Asks torch about its state and its tensors, through the objects and functions that Python hands
// over. Each question is false after an error, so a chain of them stops there.
#pragma once

#include "api.h"

namespace fastnoise {
namespace {

// One of the objects of fastnoise/_engine/shortcut.py.
class Known {
 public:
  explicit Known(const char* name) : name_(name), next_(all_) { all_ = this; }
  operator PyObject*() const { return object_; }

  static bool configure(PyObject* objects) {
    for (Known* k = all_; k; k = k->next_) {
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

  // Python's way into a C function costs about as much as these do, so it is skipped.
  Ref operator()() const {
    using Fast = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
    const auto erased = reinterpret_cast<void (*)()>(function_);
    if (flags_ == METH_FASTCALL) return Ref(reinterpret_cast<Fast>(erased)(self_, nullptr, 0));
    return Ref(flags_ == METH_NOARGS ? function_(self_, nullptr) : PyObject_CallNoArgs(object_));
  }
  Ref of(PyObject* self) const { return Ref(get_(object_, self, nullptr)); }  // For a property.
  bool is_type_of(PyObject* object) const {
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == object_;
  }

 private:
  static inline Known* all_;
  const char* name_;
  Known* next_;
  PyObject *object_, *self_;
  PyCFunction function_;
  descrgetfunc get_;
  int flags_;
};

// An attribute's name. Call it to read the attribute.
struct Attribute {
  const char* text;
  PyObject* name = nullptr;
  PyObject* interned() { return name ? name : name = PyUnicode_InternFromString(text); }
  Ref operator()(PyObject* object) { return Ref(PyObject_GetAttr(object, interned())); }
};

Known tensor_type("Tensor"), parameter_type("Parameter"), dlpack("dlpack");
Known dispatch_modes("dispatch_modes"), function_modes("function_modes");
Known forward_ad("forward_ad"), dual_level("dual_level"), backward_pass("backward_pass");
Known grad_enabled("grad_enabled"), inference_mode("inference_mode");
Known implementation("implementation"), version("version");

// As in fastnoise/_torch/shortcut.py. An at::Tensor is the address of its implementation.
struct {
  i32 (*storage_offset)(void* const* tensor, i64* elements);
  i32 (*storage_size)(void* const* tensor, i64* bytes);
  bool (*is_neg)(void* const* tensor);
  bool (*is_inference)(void* const* tensor);
  void (*bump_version)(void* const* tensor);
  bool (*requires_grad)(void* implementation);
  bool (*thread_includes)(u16 dispatch_key);
  void* const* (*jit_trace)();  // A shared_ptr, which starts with what it points to.
  size_t transforms[2];  // The dispatch keys of torch.func.
} native;

bool yes(PyObject* result) { return result == Py_True; }
bool no(PyObject* result) { return result == Py_False || (result && !PyObject_IsTrue(result)); }
bool is_negative(PyObject* result) { return result && PyLong_AsLong(result) < 0; }

bool read(PyObject* object, u64& value) {
  if (!object || !PyLong_CheckExact(object)) return false;
  // Where it is wide enough, the first is several times quicker.
  value = sizeof(long) == 8 ? PyLong_AsUnsignedLong(object) : PyLong_AsUnsignedLongLong(object);
  return value != ~0ull || !PyErr_Occurred();
}

bool is_eager() {
  return no(dispatch_modes()) && !*native.jit_trace() &&
         !native.thread_includes(u16(native.transforms[0])) &&
         !native.thread_includes(u16(native.transforms[1]));
}
bool has_no_duals() { return is_negative(PyDict_GetItemWithError(forward_ad, dual_level)); }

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

constexpr int kCpu = -1, kMostDims = 16;

// A tensor that is not empty, in the memory of the CPU or of a "cuda" device.
struct Layout {
  u64 address, count, reach;  // `reach` counts the elements from the first to the last.
  Dtype dtype;  // For bool and the unsigned types, the signed one of that size.
  int type;     // Its place in the `dtypes` of fastnoise/_engine/shortcut.py.
  int device, ndim;
  bool contiguous;
  u64 sizes[kMostDims], strides[kMostDims];
  void* own;  // Its implementation, once `is_backed` has been asked.

  u64 end() const { return address + reach * element_bytes(dtype); }

  bool read(PyObject* tensor) {
    constexpr int kDlCpu = 1, kDlCuda = 2, kDlRocm = 10;
    constexpr int kTypeCount = kDtypeCount + 5;
    static constexpr u8 kTypes[kTypeCount][3] = {  // DLPack's code and bits, and the Dtype.
        {2, 16, kFloat16}, {4, 16, kBfloat16}, {2, 32, kFloat32}, {2, 64, kFloat64},
        {0, 64, kInt64},   {0, 32, kInt32},    {0, 16, kInt16},   {0, 8, kInt8},
        {6, 8, kInt8},     {1, 8, kInt8},      {1, 16, kInt16},   {1, 32, kInt32},
        {1, 64, kInt64}};
    DlTensor t;
    if (!(tensor_type.is_type_of(tensor) || parameter_type.is_type_of(tensor)) ||
        exchange->describe(tensor, &t) || t.ndim > kMostDims) {
      return false;
    }
    for (type = 0; kTypes[type][0] != t.type_code || kTypes[type][1] != t.bits;) {
      if (++type == kTypeCount) return false;
    }
    address = t.data + t.byte_offset, count = reach = 1, ndim = t.ndim;
    dtype = Dtype(kTypes[type][2]);
    device = t.device_type == kDlCpu ? kCpu : t.device_index;
    contiguous = true;
    for (int d = ndim; d--; count *= sizes[d]) {
      sizes[d] = u64(t.sizes[d]);
      strides[d] = sizes[d] == 1 ? 0 : u64(t.strides[d]);
      contiguous &= sizes[d] == 1 || strides[d] == count;
      reach += (sizes[d] - 1) * strides[d];
    }
    const bool is_gpu = t.device_type == kDlCuda || t.device_type == kDlRocm;
    return count && address && address % element_bytes(dtype) == 0 && (device == kCpu || is_gpu);
  }

  // Whether the values are the bytes at the address, and the storage still holds them all.
  bool is_backed(PyObject* tensor) {
    u64 found;
    if (!fastnoise::read(implementation.of(tensor), found)) return false;
    own = reinterpret_cast<void*>(found);
    const u64 size = element_bytes(dtype);
    i64 skip, bytes;
    return !native.is_neg(&own) && !native.storage_offset(&own, &skip) &&
           !native.storage_size(&own, &bytes) && (u64(skip) + reach) * size <= u64(bytes) &&
           address != u64(skip) * size;
  }

  bool is_untracked() const { return !native.requires_grad(own) || no(grad_enabled()); }

  // Assigning to an inference tensor's `.data` makes an ordinary one that has no version.
  bool is_writable(PyObject* tensor) const {
    return is_untracked() &&
           (native.is_inference(&own) ? yes(inference_mode()) : !!version.of(tensor));
  }

  // Call it only if `is_writable`: no exception of torch's may pass through this code.
  static void bump_version(void* own) {
    if (!native.is_inference(&own)) native.bump_version(&own);
  }
};

}  // namespace
}  // namespace fastnoise

// Keys from torch's default generators, for the usual draws. fastnoise/_keys/default.py says which
// generator a draw uses, and takes the key whenever this code declines.
#pragma once

#include "../cpu/lanes.h"
#include "../philox.h"
#include "torch.h"
#include "twister.h"

namespace fastnoise {
namespace {

CachedObject default_module("default"), ready_gpus("ready_gpus"), tapes("tapes");
CachedObject observers("observers"), take_from_cpu("take_from_cpu");
CachedObject cpu_seed("cpu_seed");
Twister twister;

enum Rule { kNoInstall, kOwnGenerator, kMatchCpu };

// The two words that torch's `random_` kernel writes for a GPU generator's seed and offset.
Key gpu_key(u64 seed, u64 offset) {
  const u32 low = u32(offset >> 2), high = u32(offset >> 34);
  u32 blocks[2][4] = {{low, high, 0, 0}, {low, high, 1, 0}};
  philox<Lanes>(blocks, round_keys(seed));
  return {u64(blocks[0][0]) << 32 | blocks[0][1], u64(blocks[1][0]) << 32 | blocks[1][1], 0};
}

// The fields of a `Handle` in fastnoise/_keys/torch_gpu.py. The first three are bound methods.
enum Field { kInitialSeed, kGetOffset, kSetOffset, kMadeUpSeed };

Ref call_method(PyObject* handle, Field which) {
  return Ref(PyObject_CallNoArgs(PyTuple_GetItem(handle, which)));
}

// These methods keep the GIL, so no other thread comes between them. False after an error.
bool take_gpu_state(PyObject* handle, u64& seed, u64& offset) {
  if (!(read(call_method(handle, kInitialSeed), seed) &&
        read(call_method(handle, kGetOffset), offset))) {
    return false;
  }
  const Ref next(PyLong_FromUnsignedLongLong(offset + 4));
  PyObject* set_offset = PyTuple_GetItem(handle, kSetOffset);
  return next && Ref(PyObject_CallFunctionObjArgs(set_offset, next.get(), nullptr));
}

// Whether the CPU generator's next key may be read from its memory, with nobody told. A key that
// is `visible` must be taken by a call that torch's function modes see.
bool may_read_twister(bool visible) {
  return twister && !PySet_Size(observers) && (!visible || no(function_modes()));
}

// Whether a GPU's generator has the CPU's seed, or the one that torch made up for it.
bool is_seeded_as_cpu(PyObject* gpu) {
  u64 seed, other;
  return read(call_method(gpu, kInitialSeed), seed) &&
         ((read(PyTuple_GetItem(gpu, kMadeUpSeed), other) && seed == other) ||
          (read(cpu_seed(), other) && seed == other));
}

// False if Python has to take the key, or after an error. No graph is capturing the device.
bool take_default_key(int device, bool for_torch, Key& key) {
  static Attribute rule_name{"rule"};
  const long rule = PyLong_AsLong(PyDict_GetItem(default_module, rule_name.interned()));
  if (device != kCpu) {
    const Ref gpu(Py_XNewRef(PyDict_GetItem(ready_gpus, Ref(PyLong_FromLong(device)))));
    if (!gpu) return false;
    if (rule == kOwnGenerator) {
      u64 seed, offset;
      if (PySet_Size(tapes) || !is_current(device)) return false;
      return take_gpu_state(gpu, seed, offset) && (key = gpu_key(seed, offset), true);
    }
    if (rule == kNoInstall && !is_seeded_as_cpu(gpu)) return false;
  }
  if (!(for_torch && rule == kOwnGenerator) && !is_outside_checkpoints()) return false;
  if (may_read_twister(!for_torch)) return twister.take(key), true;
  if (PyErr_Occurred()) return false;
  const Ref words = take_from_cpu(for_torch ? Py_False : Py_True);
  return words && PyArg_ParseTuple(words, "KKK", &key.seed, &key.stream, &key.offset);
}

}  // namespace
}  // namespace fastnoise

// The key of a draw in the shortcut. The usual kinds are taken here, and Python takes the rest.
#pragma once

#include "torch.h"
#include "twister.h"

namespace fastnoise {
namespace {

CachedObject generator_type("Generator"), taken("taken"), take_in_python("take");
CachedObject default_keys("default_keys"), hidden_keys("hidden_keys");
CachedObject per_thread("per_thread"), observers("observers"), tapes("tapes");
CachedObject tracers("tracers");
Twister twister;

// Whether a TorchKeys' next key may come straight from torch's generator, with nobody told.
bool may_take_directly(PyObject* provider) {
  return twister && !PySet_Size(observers) &&
         (provider == hidden_keys || (provider == default_keys && no(function_modes())));
}

// A draw's `generator`, `seed` and `offset`. fastnoise/_keys/source.py says what they may be.
class Keys {
 public:
  Key key{};
  u64 table = 0;  // The address of keys that replace `key`.
  u64 rows = 0;   // With a key for each row, how many.
  u64 start = 0;  // Where the draw begins, counted from a key's offset.

  Keys(PyObject* generator, PyObject* seed, PyObject* offset)
      : generator_(generator), seed_(seed), offset_(offset) {}

  // False if they are unusual or wrong.
  bool read() {
    u64 offset;
    if (generator_ == Py_None && seed_ != Py_None && (is_by_row(seed_) || is_by_row(offset_))) {
      return true;  // Python checks them, and makes the table.
    }
    if (!(fastnoise::read(offset_, offset) && offset <= 1ull << 63)) return false;
    if (generator_ == taken) return start = offset, read_key(object_.hold(Py_NewRef(seed_)));
    if (seed_ != Py_None) {
      return key.offset = offset, generator_ == Py_None && fastnoise::read(seed_, key.seed);
    }
    if (!PyList_Check(generator_) && !PyTuple_Check(generator_)) return !offset;
    return !offset && (generator_ = listed_.hold(PySequence_Tuple(generator_))) &&
           (rows = u64(PyTuple_Size(generator_)));
  }

  // Whether a key that has been given can serve `count` positions on a device.
  bool serves(u64 count, int device) const {
    if (generator_ == taken) return !table || table_device_ == device;
    return seed_ == Py_None || rows || fits_stream(key.offset, count);
  }

  // Moves the generators. With `kept`, the key is appended to that list. False after an error.
  bool take(u64 count, int device, PyObject* kept) {
    const bool may_use_host_table = device == kCpu && kept == Py_None && !is_traced();
    const bool is_done = seed_ == Py_None
                             ? is_not_capturing(device) && take_here(count, may_use_host_table)
                             : generator_ == taken || !rows;
    if (!is_done) {
      if (PyErr_Occurred()) return false;
      const u64 planned_rows = rows;
      object_.hold(PyObject_CallFunction(take_in_python, "OOOKi", generator_, seed_, offset_, count,
                                         device));
      if (!(object_ && read_key(object_) && rows == planned_rows)) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_SystemError, "fastnoise cannot read its key");
        return false;
      }
    }
    return kept == Py_None || (in_python() && !PyList_Append(kept, object_));
  }

  // A draw that repeats another's key is left out of a trace.
  bool is_traced() const { return PyList_Size(tracers) && generator_ != taken; }

  // The key that has been taken, as a borrowed reference. Null after an error.
  PyObject* in_python() {
    if (!object_) object_.hold(Py_BuildValue("KKK", key.seed, key.stream, key.offset));
    return object_;
  }

 private:
  // Whether a seed or an offset is a tensor with an element for each row.
  bool is_by_row(PyObject* value) {
    Layout t;
    return !PyLong_CheckExact(value) && !PyErr_Occurred() && describe(value, t) && t.ndim == 1 &&
           t.count > 1 && (rows = t.count);
  }

  // From a tuple, or from a table with the shape (3,) or (rows, 3).
  bool read_key(PyObject* given) {
    if (PyTuple_CheckExact(given)) {
      return PyArg_ParseTuple(given, "KKK", &key.seed, &key.stream, &key.offset);
    }
    Layout t;
    if (!(describe(given, t) && t.type == kInt64 && t.contiguous && (t.ndim == 1 || t.ndim == 2) &&
          t.sizes[t.ndim - 1] == 3)) {
      return false;
    }
    table = t.address, table_device_ = t.device, rows = t.ndim == 2 ? u64(t.sizes[0]) : 0;
    return true;
  }

  // False if Python has to take the key, or after an error.
  bool take_here(u64 count, bool may_use_host_table) {
    static Attribute block_generator{"generator"}, take{"take_slowly"}, words{"_words"};
    if (generator_ == Py_None || generator_ == hidden_keys) {
      PyObject* const provider = generator_ == Py_None ? default_keys : generator_;
      if (generator_ == Py_None && block_generator.of(per_thread) != Py_None) return false;
      if (may_take_directly(provider)) return twister.take(key), true;
      if (PyErr_Occurred()) return false;
      const Ref given = take.call(provider);
      return given && read_key(given);
    }
    // A checkpoint, or a backward pass that may be recomputing one, needs to see the draw.
    if ((rows && !may_use_host_table) || PySet_Size(tapes) || !is_negative(backward_pass())) {
      return false;
    }
    Few<Words*, 8> generators;
    for (u64 row = 0; row < std::max<u64>(rows, 1); ++row) {
      PyObject* generator = rows ? PyTuple_GetItem(generator_, Py_ssize_t(row)) : generator_;
      Words* own = generator_type.is_type_of(generator) ? words_of(words.of(generator)) : nullptr;
      if (!(own && own->direct)) return false;
      generators.add() = own;
    }
    if (!take_each(generators, count, host_table_)) return false;
    if (rows) table = reinterpret_cast<u64>(host_table_.begin());
    else key = host_table_[0];
    return true;
  }

  PyObject *generator_, *seed_, *offset_;
  Ref listed_;  // The generators, in a tuple that no other thread can change.
  Ref object_;  // The key as Python has it, if it does.
  Few<Key, 8> host_table_;
  int table_device_;
};

}  // namespace
}  // namespace fastnoise

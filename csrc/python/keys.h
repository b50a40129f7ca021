// The key of a draw in the shortcut. The usual kinds are taken here, and Python takes the rest.
#pragma once

#include "torch_keys.h"

namespace fastnoise {
namespace {

CachedObject generator_type("Generator"), source_type("Source"), take_in_python("take");
CachedObject per_thread("per_thread"), open_blocks("open_blocks"), tracers("tracers");
CachedObject block_checks("block_checks"), numbering("numbering");

// A Source, or the tuple (generator, seed, offset). fastnoise/_keys/source.py defines both.
class Keys {
 public:
  Key key{};
  u64 table = 0;  // The address of keys that replace `key`.
  u64 rows = 0;   // With a key for each row, how many.
  u64 start = 0;  // Where the draw begins, counted from a key's offset.
  bool is_numbered = false;  // Whether the table may be per_sample's, which needs `numbering_of`.

  explicit Keys(PyObject* given) : given_(given) {}

  // False if they are unusual or wrong.
  bool read() {
    if (source_type.is_type_of(given_)) {
      kind_ = Kind(PyLong_AsLong(field(kKind)));
      generator_ = field(kGeneratorField), seed_ = field(kSeedField), offset_ = field(kOffsetField);
      if (field(kDevice) != Py_None) return false;
    } else {
      generator_ = field(0), seed_ = field(1), offset_ = field(2);
      kind_ = seed_ != Py_None ? kSeed : generator_ != Py_None ? kGenerator : kDefault;
      if (!offset_) return false;
    }
    if (kind_ <= kTorchDefault && may_follow_samples()) return false;
    // It has rows once fill.py has fitted it to the draw's shape.
    if (kind_ == kSamples) return is_numbered = true, fastnoise::read(field(kRows), rows) && rows;
    if (kind_ == kSeed && generator_ == Py_None && (is_by_row(seed_) || is_by_row(offset_))) {
      return true;  // Python checks them, and makes the table.
    }
    u64 offset;
    if (!(fastnoise::read(offset_, offset) && offset <= 1ull << 63)) return false;
    if (kind_ == kTaken) {
      return start = offset, read_key(object_.hold(Py_NewRef(field(kKey))));
    }
    if (kind_ == kSeed) {
      return key.offset = offset, generator_ == Py_None && fastnoise::read(seed_, key.seed);
    }
    if (!PyList_Check(generator_) && !PyTuple_Check(generator_)) return !offset;
    return !offset && (generator_ = listed_.hold(PySequence_Tuple(generator_))) &&
           (rows = u64(PyTuple_Size(generator_)));
  }

  // A tensor's Numbering (fastnoise/_keys/numbering.py), or None to decline. Null after an error.
  PyObject* numbering_of(PyObject* tensor) const {
    return PyObject_CallFunctionObjArgs(numbering, given_, tensor, nullptr);
  }

  // Whether a key that has been given can serve `count` positions on a device.
  bool serves(u64 count, int device) const {
    if (kind_ == kTaken) return !table || table_device_ == device;
    return kind_ != kSeed || rows || fits_stream(key.offset, count);
  }

  // Moves the generators. With `kept`, the key is appended to that list. False after an error.
  bool take(u64 count, int device, PyObject* kept) {
    const bool may_use_host_table = device == kCpu && kept == Py_None && !is_traced();
    const bool is_done = kind_ == kTaken ||
                         (kind_ == kSeed ? !rows
                                         : is_not_capturing(device) &&
                                               take_here(count, device, may_use_host_table));
    if (!is_done) {
      if (PyErr_Occurred()) return false;
      const u64 planned_rows = rows;
      object_.hold(PyObject_CallFunction(take_in_python, "OKi", given_, count, device));
      if (!(object_ && read_key(object_) && rows == planned_rows)) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_SystemError, "fastnoise cannot read its key");
        return false;
      }
    }
    return kept == Py_None || (in_python() && !PyList_Append(kept, object_));
  }

  // A draw that repeats another's key is left out of a trace.
  bool is_traced() const { return PyList_Size(tracers) && kind_ != kTaken; }

  // The key that has been taken, as a borrowed reference. Null after an error.
  PyObject* in_python() {
    if (!object_) object_.hold(key_tuple(key));
    return object_;
  }

 private:
  enum Kind {
    kDefault, kTorchDefault, kTorchGenerator, kPatched, kGenerator, kSeed, kTaken, kSamples
  };
  enum SourceField { kKind, kGeneratorField, kSeedField, kOffsetField, kKey, kRows, kDevice };

  PyObject* field(int index) const { return PyTuple_GetItem(given_, index); }

  // Whether this may be inside a per_sample block, or in the backward pass of one.
  static bool may_follow_samples() {
    static Attribute samples{"samples"};
    return PyList_Size(block_checks) &&
           (samples.of(per_thread) != Py_None || !is_negative(backward_pass()));
  }

  // Whether a seed or an offset is a tensor with an element for each row.
  bool is_by_row(PyObject* value) {
    Layout t;
    return !PyLong_CheckExact(value) && !PyErr_Occurred() && describe(value, t) && t.ndim == 1 &&
           t.count > 1 && (rows = t.count);
  }

  // From a tuple, or from a table with the shape (3,) or (rows, ..., 3).
  bool read_key(PyObject* given) {
    if (PyTuple_CheckExact(given)) {
      return PyArg_ParseTuple(given, "KKK", &key.seed, &key.stream, &key.offset);
    }
    Layout t;
    if (!(describe(given, t) && t.type == kInt64 && t.contiguous && t.ndim &&
          t.sizes[t.ndim - 1] == 3)) {
      return false;
    }
    table = t.address, table_device_ = t.device, rows = t.ndim > 1 ? u64(t.sizes[0]) : 0;
    is_numbered = t.ndim > 2;
    return true;
  }

  // False if Python has to take the key, or after an error.
  bool take_here(u64 count, int device, bool may_use_host_table) {
    static Attribute block_generator{"generator"}, words{"_words"};
    if (kind_ == kTorchDefault) return take_default_key(device, true, key);
    if (kind_ == kDefault) {
      const bool may_have_block = PyList_Size(open_blocks) || PySet_Size(tapes);
      return (!may_have_block || block_generator.of(per_thread) == Py_None) &&
             take_default_key(device, false, key);
    }
    if (kind_ != kGenerator) return false;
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

  PyObject *given_, *generator_, *seed_, *offset_;
  Kind kind_;
  Ref listed_;  // The generators, in a tuple that no other thread can change.
  Ref object_;  // The key as Python has it, if it does.
  Few<Key, 8> host_table_;
  int table_device_;
};

}  // namespace
}  // namespace fastnoise

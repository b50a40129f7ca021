// Takes a default key straight from torch's CPU generator, without the cost of `random_`.
// It relies on the generator's layout, so it is used only on the releases of torch that have been
// tested, and only if one known field lies where it should.
#pragma once

#include "api.h"

#if defined(__linux__)
#include <pthread.h>
#endif

namespace fastnoise {
namespace {

class Twister {
 public:
  // From "twister" in fastnoise/_torch/shortcut.py.
  explicit Twister([[maybe_unused]] PyObject* given = nullptr) {
#if defined(__linux__)
    u64 address, function, keys;
    if (!given || !PyArg_ParseTuple(given, "KKK", &address, &function, &keys)) return;
    if (!function || reinterpret_cast<Generator*>(address)->dispatch_keys != keys) return;
    generator_ = reinterpret_cast<Generator*>(address);
    next_ = reinterpret_cast<decltype(next_)>(function);
#endif
  }

  explicit operator bool() const { return generator_; }

  void take([[maybe_unused]] Key& key) const {
#if defined(__linux__)
    // Its holder may be in a long draw of torch's, which other threads need not wait for.
    while (pthread_mutex_trylock(&generator_->mutex)) {
      const WithoutGil released(true);
      pthread_mutex_lock(&generator_->mutex);
      pthread_mutex_unlock(&generator_->mutex);
    }
    key.seed = next_(generator_);
    key.stream = next_(generator_);
    pthread_mutex_unlock(&generator_->mutex);
#endif
  }

 private:
  // The start of c10::GeneratorImpl.
  struct Generator {
    u64 virtual_table, references;
#if defined(__linux__)
    pthread_mutex_t mutex;
#endif
    u64 device, dispatch_keys;
  }* generator_ = nullptr;
  u64 (*next_)(Generator*) = nullptr;
};

}  // namespace
}  // namespace fastnoise

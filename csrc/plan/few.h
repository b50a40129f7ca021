#pragma once

#include <stddef.h>

#include <algorithm>
#include <memory>

namespace fastnoise {

// A vector that holds its first N items in place, so that a small draw allocates nothing.
// Items must be trivial to copy. They move when the vector grows.
template <class T, size_t N = 1>
class Few {
 public:
  Few() {}
  Few(const Few&) = delete;

  size_t size() const { return size_; }
  T* begin() const { return items_; }
  T* end() const { return items_ + size_; }
  T& operator[](size_t index) const { return items_[index]; }

  // The new item is not initialised.
  T& add() {
    if (size_ == room_) grow(2 * room_);
    return items_[size_++];
  }

  void reserve(size_t room) {
    if (room > room_) grow(room);
  }

 private:
  void grow(size_t room) {
    std::unique_ptr<T[]> larger(new T[room]);
    std::copy(begin(), end(), larger.get());
    heap_ = std::move(larger), items_ = heap_.get(), room_ = room;
  }

  T first_[N];
  T* items_ = first_;
  size_t size_ = 0, room_ = N;
  std::unique_ptr<T[]> heap_;
};

}  // namespace fastnoise

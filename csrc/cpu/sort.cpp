// A bucket sort. The keys' top bits deal them into buckets that fit the cache, the next bits deal
// each bucket into bins of about one key, and an insertion sort does the little that is left.
#include "sort.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <utility>
#include <vector>

#include "threads.h"

namespace fastnoise {
namespace {

constexpr u32 kChunk = 1 << 15;  // So few keys fit the cache as they are.
constexpr int kBucketBits = 12;  // A bucket holds up to about 2^12 keys,
constexpr int kMostBits = 9;     // unless that leaves each too few from a chunk.
constexpr u32 kCrowded = 32;     // Uniform keys never put so many in one bin.

// The bits that an index below `count` needs, and at least one.
int index_bits(u64 count) {
  int bits = 1;
  while (1ull << bits < count) ++bits;
  return bits;
}

u64 as_unsigned(i64 key) { return u64(key) ^ 1ull << 63; }

template <class T>
std::unique_ptr<T[]> uninitialised(u64 count) {
  std::unique_ptr<T[]> memory(new T[size_t(count)]);
  advise_huge_pages(reinterpret_cast<u64>(memory.get()), count * sizeof(T));
  return memory;
}

// Sorts words that are nearly in order. The last two wait in registers, so that a word that moves
// back only so far costs no mispredicted branch. words[-3] to words[-1] must be 0.
void insertion_sort(u64* words, u32 count) {
  u64 second = 0, last = 0;
  for (u64* next = words; next < words + count; ++next) {
    const u64 word = *next, lower = word < last ? word : last;
    last ^= word ^ lower;
    const u64 lowest = lower < second ? lower : second;
    second ^= lower ^ lowest;
    u64* place = next - 2;
    for (; lowest < place[-1]; --place) *place = place[-1];
    *place = lowest;
  }
  words[i64(count) - 2] = second;
  words[i64(count) - 1] = last;
}

// Sorts one bucket after another, of up to `most` keys.
class Sorter {
 public:
  explicit Sorter(u32 most)
      : words_(uninitialised<u64>(most + 3ull)),
        bins_(uninitialised<u32>(1ull << index_bits(most))) {
    std::fill_n(words_.get(), 3, 0);
  }

  // The order of keys whose top `shared` bits are the same.
  const u64* order(const i64* keys, u32 count, int shared) {
    u64* const words = words_.get() + 3;
    if (!by_bins(keys, count, shared, words)) {
      std::iota(words, words + count, u64(0));
      std::sort(words, words + count,
                [=](u64 a, u64 b) { return keys[a] != keys[b] ? keys[a] < keys[b] : a < b; });
    }
    return words;
  }

 private:
  // A key's index takes the place of its low bits, so that one word is compared and moved. False if
  // those bits were needed, or if a bin is crowded.
  bool by_bins(const i64* keys, u32 count, int shared, u64* words) {
    const int bits = index_bits(count), shift = 64 - bits;
    const u64 index = (1ull << bits) - 1;
    u32* const bins = bins_.get();
    std::fill_n(bins, index + 1, 0);
    for (u32 i = 0; i < count; ++i) ++bins[as_unsigned(keys[i]) << shared >> shift];
    u32 total = 0, sizes = 0;
    FASTNOISE_UNROLL
    for (u64 b = 0; b <= index; ++b) {
      const u32 size = bins[b];
      bins[b] = total;
      total += size;
      sizes |= size;
    }
    if (sizes >= kCrowded) return false;
    for (u32 i = 0; i < count; ++i) {
      const u64 key = as_unsigned(keys[i]) << shared;
      words[bins[key >> shift]++] = (key & ~index) | i;
    }
    insertion_sort(words, count);
    u64 tied = 0;  // In its top bit. Without a comparison, the loop is vectorised on any CPU.
    for (u64 i = 1; i < count; ++i) tied |= ((words[i - 1] ^ words[i]) >> bits) - 1;
    for (u64 i = 0; i < count; ++i) words[i] &= index;
    return !(tied >> 63);
  }

  std::unique_ptr<u64[]> words_;
  std::unique_ptr<u32[]> bins_;
};

// Groups the keys by their top `bits`, in place and otherwise in order. `origins` receives where
// each was, and `bounds`, which must be zeros, where each group starts and the last one ends.
void deal(i64* keys, u32 count, int bits, i64* spare, u16* origins, u16* bounds) {
  const int shift = 64 - bits;
  u32 next[1 << kMostBits] = {};
  for (u32 i = 0; i < count; ++i) ++next[as_unsigned(spare[i] = keys[i]) >> shift];
  for (u32 b = 0; b < 1u << bits; ++b) {
    bounds[b + 1] = u16(bounds[b] + std::exchange(next[b], bounds[b]));
  }
  for (u32 i = 0; i < count; ++i) {
    const i64 key = spare[i];
    const u32 place = next[as_unsigned(key) >> shift]++;
    keys[place] = key;
    origins[place] = u16(i);
  }
}

// As parallel_for, for a body that allocates. No exception may leave a thread.
template <class Body>
void allocating_for(int threads, u64 count, u64 weight, const Body& body) {
  std::atomic<bool> out_of_memory{false};
  parallel_for(threads, count, weight, [&](u64 begin, u64 end) {
    try {
      body(begin, end);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace

// Each chunk is dealt where it lies, inside the cache. A bucket is then one group from every chunk.
void argsort(i64* keys, u32 count, int threads) {
  if (count <= kChunk) {
    std::copy_n(Sorter(count).order(keys, count, 0), count, keys);
    return;
  }
  const int bits = std::min(index_bits(count) - kBucketBits, kMostBits);
  const u64 buckets = 1ull << bits, chunks = (count - 1) / kChunk + 1;
  const auto origins = uninitialised<u16>(count);
  std::vector<u16> bounds(chunks * (buckets + 1));
  const auto bounds_of = [&](u64 chunk) { return &bounds[chunk * (buckets + 1)]; };
  allocating_for(threads, chunks, kChunk, [&](u64 begin, u64 end) {
    const auto spare = uninitialised<i64>(kChunk);
    for (u64 c = begin, first = c * kChunk; c < end; ++c, first += kChunk) {
      const u32 size = u32(std::min<u64>(count - first, kChunk));
      deal(keys + first, size, bits, spare.get(), &origins[first], bounds_of(c));
    }
  });

  std::vector<u32> starts(buckets + 1);
  for (u64 c = 0; c < chunks; ++c) {
    for (u64 b = 0; b <= buckets; ++b) starts[b] += bounds_of(c)[b];
  }
  const auto result = uninitialised<u32>(count);
  allocating_for(threads, buckets, count >> bits, [&](u64 begin, u64 end) {
    u32 most = 0;
    for (u64 b = begin; b < end; ++b) most = std::max(most, starts[b + 1] - starts[b]);
    Sorter sorter(most);
    const auto bucket = uninitialised<i64>(most);
    const auto indices = uninitialised<u32>(most);
    for (u64 b = begin; b < end; ++b) {
      u32 size = 0;
      for (u64 c = 0; c < chunks; ++c) {
        const u64 first = c * kChunk;
        const u64 from = first + bounds_of(c)[b], to = first + bounds_of(c)[b + 1];
        std::copy(keys + from, keys + to, bucket.get() + size);
        std::transform(origins.get() + from, origins.get() + to, indices.get() + size,
                       [=](u16 origin) { return u32(first) + origin; });
        size += u32(to - from);
      }
      const u64* const order = sorter.order(bucket.get(), size, bits);
      std::transform(order, order + size, result.get() + starts[b],
                     [&](u64 i) { return indices[i]; });
    }
  });
  parallel_for(threads, count, 1, [&](u64 begin, u64 end) {
    std::copy(result.get() + begin, result.get() + end, keys + begin);
  });
}

}  // namespace fastnoise

// A bucket sort. The keys' top bits deal them into buckets that fit the cache, the next bits deal
// each bucket into bins of about one key, and a sorting network does the little that is left.
#include "sort.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "../values.h"
#include "threads.h"

#if FASTNOISE_X86
#include <emmintrin.h>
#endif

namespace fastnoise {
namespace {

constexpr u32 kChunk = 1 << 15;   // Up to this many keys fit the cache, and need no buckets.
constexpr int kBucketBits = 12;   // A bucket holds up to about 2^12 keys...
constexpr int kMostBits = 9;      // ...unless that would need more than 2^9 buckets.
constexpr u32 kNarrow = 1 << 13;  // Up to this many keys, 32-bit words tell nearly all apart.
constexpr u32 kCrowded = 32;      // Uniform keys never put this many in one bin.
constexpr u64 kLow = 0xFFFF;      // These bits of a key are looked at only to break a tie.

// The bits that an index below `count` needs.
int index_bits(u64 count) {
  int bits = 0;
  while (1ull << bits < count) ++bits;
  return bits;
}

template <class T>
std::unique_ptr<T[]> uninitialised(u64 count) {
  std::unique_ptr<T[]> memory(new T[size_t(count)]);
  // Only for large arrays. The allocator can often reuse its memory for a smaller one, and asking
  // for new huge pages can be slow in a virtual machine.
  const u64 bytes = count * sizeof(T);
  if (bytes >= 1 << 25) advise_huge_pages(reinterpret_cast<u64>(memory.get()), bytes);
  return memory;
}

// Several<T, n>::Type is a vector of n, or a single T if the compiler has no vector extension.
#if defined(__GNUC__)
constexpr int kVectorBytes = 16;
template <class T, int n>
struct Several {
  typedef T Type __attribute__((vector_size(n * sizeof(T))));
};
#else
constexpr int kVectorBytes = 0;
template <class T, int n>
struct Several {
  using Type = T;
};
#endif

template <class Vector>
FASTNOISE_INLINE Vector read(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

// Compare-and-swap, in each lane.
template <class Reals>
FASTNOISE_INLINE void order(Reals& low, Reals& high) {
  const Reals a = low, b = high;
#if FASTNOISE_X86 && defined(__GNUC__)  // GCC makes four instructions of each conditional.
  if constexpr (sizeof a[0] == 4) low = _mm_min_ps(a, b), high = _mm_max_ps(b, a);
  else low = _mm_min_pd(a, b), high = _mm_max_pd(b, a);
#else
  low = a < b ? a : b, high = a < b ? b : a;
#endif
}

// Sorts one bucket after another, of up to `most` keys.
//
// It sorts words that hold a key's leading bits and then its index. A word is compared as a
// positive Real, since every CPU has a vector minimum of those. A key's very first bits are not in
// the word: they choose one of kLanes separate lists. Those are interleaved in memory, so that a
// vector holds a row with one word of each, and they are all sorted at once.
template <class Real>
class Sorter {
  using Word = std::conditional_t<sizeof(Real) == 4, u32, u64>;
  static constexpr u32 kLanes = kVectorBytes ? kVectorBytes / sizeof(Real) : 1;
  static constexpr int kLaneBits = kLanes / 2, kBits = 8 * sizeof(Word);
  static constexpr Word kLeast = Word(1) << (kBits - 3);  // Added, so that no word is subnormal.
  static constexpr u32 kDepth = 5;  // The network moves a word back by at most this many rows.
  using Counts = typename Several<u32, kLanes>::Type;
  using Words = typename Several<Word, kLanes>::Type;
  using Reals = typename Several<Real, kLanes>::Type;

 public:
  explicit Sorter(u32 most)
      : room_(std::min<u64>(most + most / 4 + 256ull, ~0u)),
        words_(uninitialised<Word>(most + room_ + 2 * kDepth * kLanes)),
        numbers_(uninitialised<u32>(most + (1ull << bin_bits(most)) + room_ / kLanes)) {}

  // Sorts keys whose top `shared` bits are the same, and calls put(sorted place, index) for each.
  // less(a, b) compares the whole keys at two indices. `put` may overwrite the keys.
  template <class Less, class Put>
  void sort(const i64* keys, u32 count, int shared, const Less& less, Put put) {
    const Word index = Word((1ull << index_bits(count)) - 1);
    Word* const words = words_.get() + count + kDepth * kLanes;
    u32 sizes[kLanes];
    if (!into_bins(keys, count, shared, index, words, sizes)) {
      std::iota(words, words + count, Word(0));
      std::sort(words, words + count, less);
      for (u32 i = 0; i < count; ++i) put(i, words[i]);
      return;
    }
    const u32* const doubts = numbers_.get();
    const u32 doubted = network(words, *std::max_element(sizes, sizes + kLanes), index);
    const auto before = [&](Word a, Word b) {
      return (a ^ b) > index ? a < b : less(a & index, b & index);
    };
    for (u32 lane = 0; lane < kLanes; ++lane) {
      // An insertion sort finishes the job. It starts at each row that the network is unsure of,
      // and goes on only while words move.
      for (u32 d = 0; d < doubted; ++d) {
        for (u64 row = doubts[d]; row < sizes[lane]; ++row) {
          Word *const start = words + row * kLanes + lane, *at = start;
          for (; at >= words + kLanes && before(*at, *(at - kLanes)); at -= kLanes) {
            std::swap(*at, *(at - kLanes));
          }
          if (at == start) break;
        }
      }
    }
    for (u64 lane = 0, place = 0; lane < kLanes; place += sizes[lane++]) {
      const u64 size = sizes[lane];
      FASTNOISE_UNROLL
      for (u64 i = 0; i < size; ++i) put(place + i, words[i * kLanes + lane] & index);
    }
  }

 private:
  static int bin_bits(u32 count) { return std::max(index_bits(count - count / 8), 3); }

  // A counting sort into bins, which leaves each lane nearly in order. `sizes` receives the lanes'
  // lengths. Returns false if the keys are so uneven that this would be slow.
  bool into_bins(const i64* keys, u64 count, int shared, Word index, Word* words, u32* sizes) {
    const int bits = bin_bits(u32(count)) - kLaneBits;  // Within a lane.
    Word* __restrict const unsorted = words_.get();
    u32* __restrict const bin_of = numbers_.get();
    u32* const bins = numbers_.get() + count;
#if defined(__clang__)  // clang would otherwise fill only half of each vector.
#pragma clang loop vectorize_width(kLanes)
#endif
    for (u32 i = 0; i < u32(count); ++i) {
      const Word key = Word(((u64(keys[i]) & ~kLow) ^ 1ull << 63) << shared >> (64 - kBits));
      const Word rest = key << kLaneBits;
      unsorted[i] = (rest >> 2 & ~index) + kLeast + i;
      bin_of[i] = u32(rest >> (kBits - bits)) * kLanes + u32(key >> 1 >> (kBits - 1 - kLaneBits));
    }
    const u64 bin_count = u64(kLanes) << bits;
    std::fill_n(bins, bin_count, 0);
    FASTNOISE_UNROLL
    for (u64 i = 0; i < count; ++i) ++bins[bin_of[i]];

    u32 lanes[kLanes], crowds[kLanes];
    std::iota(lanes, lanes + kLanes, 0);
    Counts total{}, crowd{}, first = read<Counts>(lanes);
    for (u64 b = 0; b < bin_count; b += kLanes) {
      const Counts size = read<Counts>(bins + b), start = total * kLanes + first;
      memcpy(bins + b, &start, sizeof start);
      total += size, crowd |= size;
    }
    memcpy(sizes, &total, sizeof total), memcpy(crowds, &crowd, sizeof crowd);
    const auto [shortest, longest] = std::minmax_element(sizes, sizes + kLanes);
    if (*std::max_element(crowds, crowds + kLanes) >= kCrowded || *longest > room_ / kLanes) {
      return false;
    }
    // Pads the shorter lanes with infinities. When `network` sets the index bits of one it gets a
    // NaN, which compares false, so the padding is never reported as out of order.
    std::fill(words + u64(*shortest) * kLanes, words + (u64(*longest) + kDepth) * kLanes,
              bit_cast<Word>(Real(INFINITY)));
    FASTNOISE_UNROLL
    for (u64 i = 0; i < count; ++i) {
      const u32 bin = bin_of[i], place = bins[bin];
      bins[bin] = place + kLanes;
      words[place] = unsorted[i];
    }
    return true;
  }

  // Passes the rows through kDepth registers that hold back the greatest words so far, like several
  // passes of a bubble sort at once. It lists in numbers_ the rows with a word whose key bits are
  // not greater than those before it, which may still be out of order, and returns their number.
  u32 network(Word* words, u32 rows, Word index) {
    Reals held[kDepth] = {};
    Words last{};
    u32 *const doubts = numbers_.get(), doubted = 0;
    for (i64 row = -i64(kDepth); row < i64(rows); ++row) {
      Reals x = read<Reals>(words + (row + kDepth) * kLanes);
      FASTNOISE_UNROLL
      for (u32 d = 0; d < kDepth; ++d) order(x, held[d]);
      memcpy(words + row * kLanes, &x, sizeof x);
      const auto unsure = x <= bit_cast<Reals>(last | index);
      last = bit_cast<Words>(x);
      u64 halves[2] = {};
      memcpy(halves, &unsure, sizeof unsure);
      if ((halves[0] | halves[1]) && row > 0) doubts[doubted++] = u32(row);
    }
    return doubted;
  }

  u64 room_;  // Words for all the lanes, each padded to the length of the longest.
  std::unique_ptr<Word[]> words_;
  std::unique_ptr<u32[]> numbers_;
};

template <class Body>
void with_sorter(u32 most, const Body& body) {
  if (most <= kNarrow) body(Sorter<float>(most));
  else body(Sorter<double>(most));
}

// Groups a chunk's keys by their top `bits`, in place and stably. Each key's low 16 bits are saved
// in `lows`, and replaced by its old index in the chunk. `bounds`, which must hold zeros, receives
// where each group starts and the last one ends.
void deal(i64* keys, u64 count, int bits, i64* spare, u16* lows, u16* bounds) {
  const int shift = 64 - bits;
  u32 next[1 << kMostBits] = {};
  FASTNOISE_UNROLL
  for (u64 i = 0; i < count; ++i) ++next[u64(keys[i]) >> shift];
  for (u64 i = 0; i < count; ++i) lows[i] = u16(keys[i]);
  for (u32 b = 0; b < 1u << bits; ++b) {  // Negative keys come first.
    bounds[b + 1] = u16(bounds[b] + std::exchange(next[b ^ 1u << (bits - 1)], bounds[b]));
  }
  FASTNOISE_UNROLL
  for (u64 i = 0; i < count; ++i) {
    const u64 key = u64(keys[i]);
    spare[next[key >> shift]++] = i64((key & ~kLow) | i);
  }
  std::copy_n(spare, count, keys);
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

// Each chunk is first grouped in place, while it is in the cache. A bucket is then the same group
// from every chunk, and is gathered and sorted by itself.
void argsort(i64* keys, u32 count, int threads) {
  if (i64 few[8]; count <= std::size(few)) {  // Each key's place is the count of those before it.
    std::copy_n(keys, count, few);
    for (u32 i = 0; i < count; ++i) {
      u32 place = 0;
      for (u32 j = 0; j < count; ++j) place += std::pair(few[j], j) < std::pair(few[i], i);
      keys[place] = i;
    }
    return;
  }
  if (count <= kChunk) {
    const auto less = [=](u64 a, u64 b) { return std::pair(keys[a], a) < std::pair(keys[b], b); };
    return with_sorter(count, [&](auto sorter) {
      sorter.sort(keys, count, 0, less, [=](u64 place, u64 i) { keys[place] = i64(i); });
    });
  }
  const int bits = std::min(index_bits(count) - kBucketBits, kMostBits);
  const u64 buckets = 1ull << bits, chunks = (count - 1) / kChunk + 1;
  const auto lows = uninitialised<u16>(count);
  std::vector<u16> bounds(chunks * (buckets + 1));
  const auto bounds_of = [&](u64 chunk) { return &bounds[chunk * (buckets + 1)]; };
  allocating_for(threads, chunks, kChunk, [&](u64 begin, u64 end) {
    const auto spare = uninitialised<i64>(kChunk);
    for (u64 c = begin, first = c * kChunk; c < end; ++c, first += kChunk) {
      const u64 size = std::min<u64>(count - first, kChunk);
      deal(keys + first, size, bits, spare.get(), &lows[first], bounds_of(c));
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
    const auto bucket = uninitialised<i64>(most);
    const auto indices = uninitialised<u32>(most);
    const auto less = [&](u64 a, u64 b) {
      if (bucket[a] >> 16 != bucket[b] >> 16) return bucket[a] < bucket[b];
      return std::pair(lows[indices[a]], a) < std::pair(lows[indices[b]], b);
    };
    with_sorter(most, [&](auto sorter) {
      for (u64 b = begin; b < end; ++b) {
        u32 size = 0;
        for (u64 c = 0; c < chunks; ++c) {
          const u32 first = u32(c * kChunk), n = bounds_of(c)[b + 1] - bounds_of(c)[b];
          const i64* __restrict const group = keys + first + bounds_of(c)[b];
          i64* __restrict const copy = bucket.get() + size;
          u32* __restrict const origins = indices.get() + size;
          for (u64 i = 0; i < n; ++i) origins[i] = first + (u32(copy[i] = group[i]) & u32(kLow));
          size += n;
        }
        sorter.sort(bucket.get(), size, bits, less,
                    [out = result.get() + starts[b], from = indices.get()](u64 place, u64 i) {
                      out[place] = from[i];
                    });
      }
    });
  });
  parallel_for(threads, count, 1, [&](u64 begin, u64 end) {
    std::copy(result.get() + begin, result.get() + end, keys + begin);
  });
}

}  // namespace fastnoise

#include "categories.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "../values.h"
#include "threads.h"

namespace fastnoise {
namespace {

// A tensor over a foreign buffer need not be aligned.
template <class T>
T read(u64 address, u64 index) {
  T value;
  memcpy(&value, reinterpret_cast<const char*>(address) + index * sizeof(T), sizeof(T));
  return value;
}

template <class Body>
void each_row(const Rows& job, const Body& body) {
  parallel_for(job.threads, job.rows, job.n, [&](u64 begin, u64 end) {
    for (u64 r = begin; r < end; ++r) body(r, job.input + r * job.n * job.size);
  });
}

int bit_length(u64 x) { return x ? 1 + bit_length(x >> 1) : 0; }

template <class Bits>
bool can_be_sampled(u64 row, u64 n, u64 needed, Bits infinity) {
  constexpr u64 kBlock = 1 << 16;  // Counters as narrow as the weights vectorise best.
  u64 all_positive = 0, all_zero = 0;
  for (u64 begin = 0; begin < n; begin += kBlock) {
    Bits positive = 0, zero = 0;
    for (u64 k = begin, end = std::min(n, begin + kBlock); k < end; ++k) {
      const Bits bits = read<Bits>(row, k);
      positive += Bits(bits - 1) < infinity - 1;
      zero += Bits(bits << 1) == 0;
    }
    all_positive += positive, all_zero += zero;
  }
  return all_positive >= needed && all_positive + all_zero == n;
}

struct Runner {
  i64 score, index;
  bool operator<(const Runner& other) const {
#if defined(__clang__)  // It would work out both answers every time.
    if (__builtin_expect(score != other.score, 1)) return score > other.score;
#endif
    return score != other.score ? score > other.score : index < other.index;
  }
};

// Whenever the room is full, the best `count` stay, and the last of them is the score to beat.
void race(const i64* scores, u64 n, Runner* best, u64 room, u64 count, i64* out) {
  u64 held = 0;
  for (; held < room; ++held) best[held] = {scores[held], i64(held)};
  for (u64 k = room;;) {
    std::nth_element(best, best + count - 1, best + held);
    if (k == n) break;
    const i64 bar = best[count - 1].score;
    for (held = count; held < room; ++k) {
      k = u64(std::find_if(scores + k, scores + n, [bar](i64 s) { return s > bar; }) - scores);
      if (k == n) break;
      best[held++] = {scores[k], i64(k)};
    }
  }
  std::sort(best, best + count);
  for (u64 j = 0; j < count; ++j) out[j] = best[j].index;
}

int exponent(double x) {
  int e;
  std::frexp(x, &e);
  return e;
}

// floor(weight * 2^power), where the power may be beyond a double's range.
struct Scale {
  explicit Scale(int power)
      : first(std::ldexp(1.0, power / 2)), second(std::ldexp(1.0, power - power / 2)) {}
  i64 operator()(double weight) const { return i64(weight * first * second); }
  double first, second;
};

template <class Real>
void sum_row(u64 row, u64 n, i64* out) {
  Real largest = 0;
  for (u64 k = 0; k < n; ++k) largest = std::max(largest, read<Real>(row, k));
  const int a = 62 - bit_length(n - 1) - exponent(largest);
  const Scale rough(a);
  i64 bound = i64(n), sum = 0;
  for (u64 k = 0; k < n; ++k) bound += rough(read<Real>(row, k));
  const Scale share(a + 63 - exponent(double(bound)));
  for (u64 k = 0; k < n; ++k) out[k] = sum += share(read<Real>(row, k));
}

}  // namespace

u64 first_refused(const Rows& job) {
  std::vector<char> fine(job.rows);
  each_row(job, [&](u64 r, u64 row) {
    fine[r] = job.size == 4 ? can_be_sampled<u32>(row, job.n, job.count, 0xFFu << 23)
                            : can_be_sampled<u64>(row, job.n, job.count, 0x7FFull << 52);
  });
  return u64(std::find(fine.begin(), fine.end(), 0) - fine.begin());
}

void winners(const Rows& job) {
  const u64 room = std::min(job.n, 2 * job.count);
  const std::unique_ptr<Runner[]> best(new Runner[job.rows * room]);
  each_row(job, [&](u64 r, u64 row) {
    i64* out = reinterpret_cast<i64*>(job.output) + r * job.count;
    race(reinterpret_cast<const i64*>(row), job.n, &best[r * room], room, job.count, out);
  });
}

// A guide counts the sums below each value of the top bits, so a point has few left to search.
void choose(const Rows& job) {
  const int bits = bit_length(std::min(job.n, job.count));
  const u64 width = (1ull << bits) + 1;
  const auto top = [bits](i64 x) { return u64(x) << 1 >> (64 - bits); };
  const std::unique_ptr<i64[]> sums(new i64[job.rows * job.n]);
  std::vector<u64> guides(job.rows * width);
  each_row(job, [&](u64 r, u64 weights) {
    i64* row = &sums[r * job.n];
    (job.size == 4 ? sum_row<float> : sum_row<double>)(weights, job.n, row);
    u64* guide = &guides[r * width];
    for (u64 k = 0; k < job.n; ++k) ++guide[top(row[k]) + 1];
    std::partial_sum(guide, guide + width, guide);
  });
  i64* points = reinterpret_cast<i64*>(job.output);
  parallel_for(job.threads, job.rows * job.count, 1, [&](u64 begin, u64 end) {
    constexpr u64 kBatch = 256;  // A loop without branches overlaps its cache misses.
    u64 low[kBatch], high[kBatch];
    while (begin < end) {
      const u64 r = begin / job.count;
      const u64 size = std::min({kBatch, end - begin, (r + 1) * job.count - begin});
      const i64* row = &sums[r * job.n];
      const u64* guide = &guides[r * width];
      i64* batch = points + begin;
      for (u64 j = 0; j < size; ++j) {
        // Such a point is its words less one. Words of 0 come out as 1, which also gives point 0.
        batch[j] = i64(high_product(u64(row[job.n - 1]), u64(batch[j]) + 1));
        low[j] = guide[top(batch[j])], high[j] = guide[top(batch[j]) + 1];
      }
      for (int step = 0; step < 3; ++step) {  // These settle most points.
        for (u64 j = 0; j < size; ++j) low[j] += row[std::min(low[j], job.n - 1)] <= batch[j];
      }
      for (u64 j = 0; j < size; ++j) {
        const i64* first = row + std::min(low[j], job.n - 1);
        if (*first <= batch[j]) first = std::upper_bound(first, row + high[j], batch[j]);
        batch[j] = first - row;
      }
      begin += size;
    }
  });
}

}  // namespace fastnoise

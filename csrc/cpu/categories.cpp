#include "categories.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "../values.h"
#include "access.h"
#include "threads.h"

namespace fastnoise {
namespace {

template <class Body>
void each_row(const Rows& job, const Body& body) {
  parallel_for(job.threads, job.rows, job.n, [&](u64 begin, u64 end) {
    for (u64 r = begin; r < end; ++r) body(r, job.input + r * job.n * job.size);
  });
}

int bit_length(u64 x) { return x ? 1 + bit_length(x >> 1) : 0; }

// Whether all n weights are finite and not negative, and `needed` of them are positive.
template <class Bits>
bool can_be_sampled(u64 row, u64 n, u64 needed, Bits infinity) {
  // Counters as narrow as the weights vectorise best. In a block of this size they cannot overflow.
  constexpr u64 kBlock = 1 << 16;
  u64 all_positive = 0, all_zero = 0;
  for (u64 begin = 0; begin < n; begin += kBlock) {
    Bits positive = 0, zero = 0;
    for (u64 k = begin, end = std::min(n, begin + kBlock); k < end; ++k) {
      const Bits bits = load<Bits>(row, k);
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
#if defined(__clang__)  // clang would otherwise do both comparisons every time.
    if (__builtin_expect(score != other.score, 1)) return score > other.score;
#endif
    return score != other.score ? score > other.score : index < other.index;
  }
};

// Writes the indices of the `count` highest scores. `best` has `room` for candidates. Whenever it
// is full, only the best `count` stay, and a later score must beat the worst of those to get in.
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

// Turns a weight into its integer share, floor(weight * 2^power). 2^power may be beyond the type's
// range, so it is applied as two factors.
template <class Real>
struct Share {
  Share() = default;
  explicit Share(int power)
      : first(std::ldexp(Real(1), power / 2)), second(std::ldexp(Real(1), power - power / 2)) {}
  i64 operator()(Real weight) const { return i64(weight * first * second); }

  // The sum of some weights' shares. The conversion to int64 does not vectorise, so it has a loop
  // of its own, and the products do.
  i64 sum(u64 row, u64 begin, u64 end) const {
    constexpr u64 kAtOnce = 64;
    i64 total = 0;
    for (; begin + kAtOnce <= end; begin += kAtOnce) {
      Real scaled[kAtOnce];
      for (u64 k = 0; k < kAtOnce; ++k) scaled[k] = load<Real>(row, begin + k) * first * second;
      FASTNOISE_UNROLL
      for (u64 k = 0; k < kAtOnce; ++k) total += i64(scaled[k]);
    }
    for (; begin < end; ++begin) total += (*this)(load<Real>(row, begin));
    return total;
  }

  Real first, second;
};

// Finds the power that docs/stream.md gives a row. That depends only on the exponent of an integer
// sum, which the page calls `bound`. A floating-point sum and its error almost always settle the
// exponent, so the largest weight and the exact sum are computed only if they do not.
template <class Real>
Share<Real> share_in_row(u64 row, u64 n) {
  constexpr u64 kLanes = 8;
  double sums[kLanes] = {};
  const u64 part = n / kLanes;
  for (u64 k = 0; k < part; ++k) {
    for (u64 lane = 0; lane < kLanes; ++lane) sums[lane] += load<Real>(row, k * kLanes + lane);
  }
  for (u64 k = part * kLanes; k < n; ++k) sums[k % kLanes] += load<Real>(row, k);
  const double total = std::accumulate(sums, sums + kLanes, 0.0);
  const double error = double(part + 2 * kLanes) * 0x1p-52;
  // `bound` is at most n more than a scaled sum of at least 2^(room - 1), which limits their ratio.
  const int room = 62 - bit_length(n - 1);
  const double most = total * (1 + error) * (1 + std::ldexp(double(n), 1 - room));
  if (total > 0x1p-900 && std::isfinite(most) && exponent(most) == exponent(total * (1 - error))) {
    return Share<Real>(63 - exponent(most));
  }
  // Floats that are not negative are ordered as their bits are, and an integer maximum vectorises.
  std::conditional_t<sizeof(Real) == 4, i32, i64> largest = 0;
  for (u64 k = 0; k < n; ++k) largest = std::max(largest, load<decltype(largest)>(row, k));
  const int a = room - exponent(bit_cast<Real>(largest));
  const double sum = std::ldexp(total, a), slack = sum * error;
  double bound = sum + slack + double(n);
  if (!std::isfinite(bound) || exponent(bound) != exponent(sum - slack)) {
    bound = double(i64(n) + Share<Real>(a).sum(row, 0, n));
  }
  return Share<Real>(a + 63 - exponent(bound));
}

// Finds where each sample's point falls among the running sums of its row's shares. A row is cut
// into blocks of weights, a few blocks for each sample, and only the sum at the end of each block
// is kept. A guide table, indexed by a point's top bits, gives the first block that could hold the
// point, so few blocks are left to search.
template <class Real>
class Search {
 public:
  explicit Search(const Rows& job)
      : n_(job.n), count_(job.count), length_(std::max<u64>(n_ / (kBlocks * count_), 1)),
        blocks_((n_ + length_ - 1) / length_), bits_(bit_length(std::min(n_, count_))),
        width_((1ull << bits_) + 1),
        room_(std::min(job.rows, std::max<u64>(kScratch / (blocks_ + width_), u64(job.threads)))),
        sums_(new i64[room_ * blocks_]), guides_(new u64[room_ * width_]), shares_(room_) {}

  u64 room() const { return room_; }  // How many rows `run` can take at once.

  void run(const Rows& job) {
    each_row(job, [&](u64 r, u64 weights) { sum_row(r, weights); });
    i64* points = reinterpret_cast<i64*>(job.output);
    parallel_for(job.threads, job.rows * count_, length_, [&](u64 begin, u64 end) {
      for (u64 size; begin < end; begin += size) {
        const u64 r = begin / count_;
        size = std::min({kBatch, end - begin, (r + 1) * count_ - begin});
        search(r, job.input + r * n_ * sizeof(Real), points + begin, size);
      }
    });
  }

 private:
  static constexpr u64 kBlocks = 16;        // Blocks for each sample.
  static constexpr u64 kScratch = 1 << 18;  // Words of scratch, unless a row per thread needs more.
  static constexpr u64 kBatch = 256;        // Points searched together, so cache misses overlap.

  u64 top(i64 sum) const { return u64(sum) << 1 >> (64 - bits_); }

  void sum_row(u64 r, u64 weights) {
    const Share<Real> share = shares_[r] = share_in_row<Real>(weights, n_);
    i64 *const sums = &sums_[r * blocks_], sum = 0;
    const u64 n = n_, length = length_;
    for (u64 k = 0; length == 1 && k < n; ++k) sums[k] = sum += share(load<Real>(weights, k));
    for (u64 k = 0, block = 0; length > 1 && k < n; k += length) {
      sums[block++] = sum += share.sum(weights, k, std::min(n, k + length));
    }
    u64* const guide = &guides_[r * width_];
    std::fill(guide, guide + width_, 0);
    for (u64 block = 0, blocks = blocks_; block < blocks; ++block) ++guide[top(sums[block]) + 1];
    std::partial_sum(guide, guide + width_, guide);
  }

  void search(u64 r, u64 weights, i64* points, u64 size) const {
    const i64* const sums = &sums_[r * blocks_];
    const u64 *const guide = &guides_[r * width_], last = blocks_ - 1, length = length_;
    u64 low[kBatch], high[kBatch];
    for (u64 j = 0; j < size; ++j) {
      // The point was drawn below 2^64 - 1, which makes it its 64 random bits minus 1. Adding 1
      // recovers them, to be scaled by the real sum. Bits of 0 come back as 1, which scales to 0
      // too.
      points[j] = i64(high_product(u64(sums[last]), u64(points[j]) + 1));
      low[j] = guide[top(points[j])], high[j] = guide[top(points[j]) + 1];
    }
    for (int step = 0; step < 3; ++step) {  // Three steps with no branch find most points' blocks.
      for (u64 j = 0; j < size; ++j) low[j] += sums[std::min(low[j], last)] <= points[j];
    }
    for (u64 j = 0; j < size; ++j) {
      const i64* block = sums + std::min(low[j], last);
      if (*block <= points[j]) block = std::upper_bound(block, sums + high[j], points[j]);
      u64 k = u64(block - sums) * length;
      if (length > 1) {
        i64 rest = points[j] - (k ? block[-1] : 0);
        while (k + 1 < n_ && (rest -= shares_[r](load<Real>(weights, k))) >= 0) ++k;
      }
      points[j] = i64(k);
    }
  }

  const u64 n_, count_, length_, blocks_;
  const int bits_;
  const u64 width_, room_;
  const std::unique_ptr<i64[]> sums_;
  const std::unique_ptr<u64[]> guides_;
  std::vector<Share<Real>> shares_;
};

template <class Real>
void choose_in_groups(Rows job) {
  Search<Real> search(job);
  for (u64 left = job.rows; left; left -= job.rows) {
    job.rows = std::min(left, search.room());
    search.run(job);
    job.input += job.rows * job.n * job.size, job.output += job.rows * job.count * sizeof(i64);
  }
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

void choose(const Rows& job) {
  (job.size == 4 ? choose_in_groups<float> : choose_in_groups<double>)(job);
}

}  // namespace fastnoise

// multinomial's checks, its race and its search. docs/stream.md defines them, and
// csrc/cpu/categories.cpp does the same on the CPU. Op is Race, and FASTNOISE_WEIGHT is a Dtype.
#include "device.cuh"

namespace fastnoise {

constexpr Dtype kWeight = Dtype(FASTNOISE_WEIGHT);
constexpr i64 kNoScore = i64(1ull << 63);
constexpr u32 kMostWarps = kThreads / 32;

FASTNOISE_INLINE Real read_weight(const SamplerParams& p, u64 index) {
  const auto stored = __ldg(reinterpret_cast<const Types<kWeight>::Stored*>(p.weights) + index);
  if constexpr (kWeight == kFloat16) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(stored)));
    return wide;
  }
  return kWeight == kBfloat16 ? from_bfloat16(u16(stored)) : stored;
}

FASTNOISE_INLINE bool is_valid(Real weight) { return weight >= 0 && weight - weight == 0; }

FASTNOISE_INLINE void require_weights(bool condition) {
  assert_on_gpu(condition, "fastnoise.multinomial: a weight is negative, infinite or NaN, or too "
                           "few are positive");
}

// A row's key. Its offset is that of the row's first position, where a row takes `each`.
FASTNOISE_INLINE Key row_key(const SamplerParams& p, u64 row, u64 each, u64 salt) {
  const Key key = p.keys ? reinterpret_cast<const Key*>(p.keys)[row / p.rows_per_key] : p.key;
  return {key.seed, key.stream ^ salt, key.offset + row % p.rows_per_key * each};
}

template <class T>
FASTNOISE_INLINE T from_lane(T value, u32 lane) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
  FASTNOISE_UNROLL
  for (u32& word : words.at) word = __shfl_sync(~0u, word, lane % 32);
  return bit_cast<T>(words);
}

// The threads that share one part of a row. All the threads of a block must call its methods, so a
// team past the last row gets an empty part.
struct Team {
  u32 size, member;
  u64 item, row;   // `item` counts the parts of all rows.
  u64 begin, end;  // Within the row.
  bool leads;      // Whether this thread writes the team's result.

  __device__ Team(const SamplerParams& p, u64 parts) : size(u32(p.team)) {
    member = threadIdx.x % size;
    item = u64(blockIdx.x) * (blockDim.x / size) + threadIdx.x / size;
    const bool has_work = item < p.rows * parts;
    const u64 length = (p.n + parts - 1) / parts;
    row = has_work ? item / parts : 0, leads = has_work && member == 0;
    begin = has_work ? min(item % parts * length, p.n) : p.n, end = min(begin + length, p.n);
  }

  // Every member gets the result. No order of combining may change it.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    for (u32 step = 1; step < min(size, 32u); step *= 2) {
      value = combine(value, from_lane(value, threadIdx.x ^ step));
    }
    if (size <= 32) return value;
    const T* const warps = share(value);
    value = warps[0];
    for (u32 warp = 1; warp < size / 32; ++warp) value = combine(value, warps[warp]);
    return value;
  }

  __device__ u64 sum(u64 value) const {
    return reduce(value, [](u64 a, u64 b) { return a + b; });
  }

  // The sum of the earlier members' values.
  __device__ u64 sum_before(const u64 own) const {
    u64 value = own;
    for (u32 step = 1; step < min(size, 32u); step *= 2) {
      const u64 earlier = from_lane(value, threadIdx.x - step);
      if (member % 32 >= step) value += earlier;
    }
    if (size <= 32) return value - own;
    const u64* const warps = share(value);
    for (u32 warp = 0; warp < member / 32; ++warp) value += warps[warp];
    return value - own;
  }

 private:
  // The values of each warp's last lane.
  template <class T>
  __device__ const T* share(T value) const {
    __shared__ T warps[kMostWarps];
    __syncthreads();  // Until now, some may be reading the last ones.
    if (member % 32 == 31) warps[member / 32] = value;
    __syncthreads();
    return warps;
  }
};

// Only checks, for several samples without replacement. `count` weights must be positive.
extern "C" __global__ void __launch_bounds__(kThreads) fastnoise_check(const SamplerParams p) {
  const Team team(p, 1);
  u64 positive = 0;
  bool valid = true;
  for (u64 k = team.begin + team.member; k < team.end; k += team.size) {
    const Real weight = read_weight(p, team.row * p.n + k);
    valid &= is_valid(weight), positive += weight > 0;
  }
  positive = team.sum(positive);
  require_weights(valid && (!team.leads || positive >= p.count));
}

struct Runner {
  i64 score;
  u64 index;
};

FASTNOISE_INLINE Runner faster(Runner a, Runner b) {
  return a.score > b.score || (a.score == b.score && a.index < b.index) ? a : b;
}

// One sample, in one pass over the weights. With several parts, phase 0 leaves each part's winner
// in the scratch, and phase 1 has one team for each row choose among those.
extern "C" __global__ void __launch_bounds__(kThreads) fastnoise_race(const SamplerParams p) {
  const Team team(p, p.phase ? 1 : p.parts);
  Runner* const winners = reinterpret_cast<Runner*>(p.scratch);
  Runner best{kNoScore, 0};
  bool valid = true;
  if (p.phase) {
    for (u64 part = team.member; part < p.parts; part += team.size) {
      best = faster(best, winners[team.row * p.parts + part]);
    }
  } else {
    const Key key = row_key(p, team.row, p.n, Race::kSalt);
    const RoundKeys keys = round_keys(key.seed);
    const u64 first = (key.offset + team.begin) / 4 + team.member;
#pragma unroll 1
    for (u64 block = first; block * 4 < key.offset + team.end; block += team.size) {
      const Constants<Real> no_constants{};
      Real e[4];
      Blocks(keys, key.stream, block).values(u32(block), no_constants, GlobalTable(), e);
      FASTNOISE_UNROLL
      for (int j = 0; j < 4; ++j) {
        const u64 k = block * 4 + j - key.offset;
        if (k - team.begin >= team.end - team.begin) continue;
        const Real weight = read_weight(p, team.row * p.n + k);
        const i64 score = bit_cast<i64>(Race::finish(e[j], no_constants, weight));
        valid &= is_valid(weight);
        if (weight > 0 && score > best.score) best = {score, k};
      }
    }
  }
  best = team.reduce(best, faster);
  const bool is_final = p.phase || p.parts == 1;
  require_weights(valid && !(team.leads && is_final && best.score == kNoScore));
  if (team.leads && is_final) reinterpret_cast<u64*>(p.out)[team.row] = best.index;
  else if (team.leads) winners[team.item] = best;
}

// As frexp's, for a positive number.
FASTNOISE_INLINE int exponent(double x) {
  const bool subnormal = x < 0x1p-1022;
  return int(bit_cast<u64>(subnormal ? x * 0x1p64 : x) >> 52) - (subnormal ? 1022 + 64 : 1022);
}

// A weight's share: floor(weight * 2^power), where the power may be beyond a double's range.
struct Share {
  __device__ explicit Share(int power)
      : first(bit_cast<double>(u64(power / 2 + 1023) << 52)),
        second(bit_cast<double>(u64(power - power / 2 + 1023) << 52)) {}
  __device__ u64 operator()(double weight) const { return u64(i64(weight * first * second)); }
  double first, second;
};

// The scratch of a draw with replacement. After the running sums of each row, which start again at
// each part, it has three words for each part.
struct Sums {
  struct Part {
    double largest;
    u64 rough, total;
  };
  u64* running;
  Part* parts;

  __device__ Sums(const SamplerParams& p, u64 row) {
    u64* const all = reinterpret_cast<u64*>(p.scratch);
    running = all + row * p.n;
    parts = reinterpret_cast<Part*>(all + p.rows * p.n) + row * p.parts;
  }
};

// One of a row's samples, as a point below the sum of the row's shares.
FASTNOISE_INLINE u64 point_of(const SamplerParams& p, u64 row, u64 sample, u64 total) {
  const Key key = row_key(p, row, p.count, Choice::kSalt);
  const u64 position = key.offset + sample, block = position / 4;
  u32 x[2][4];
  FASTNOISE_UNROLL
  for (int n = 0; n < 2; ++n) {
    x[n][0] = u32(block), x[n][1] = counter_high<Choice>(block, n);
    x[n][2] = u32(key.stream), x[n][3] = u32(key.stream >> 32);
  }
  philox<Thread>(x, round_keys(key.seed));
  u64 fraction = 0;
  FASTNOISE_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (position % 4 == j) fraction = Choice::from_words(x[0][j], x[1][j], 0, nullptr);
  }
  return Choice::finish(fraction, {}, total);
}

// Finds a row's largest weight, then its rough sum, and then its running sums. With several parts,
// those are phases 0, 1 and 2, and each reads what the ones before it have left in the scratch.
// With no scratch, a row is one part and has few samples, which this kernel then finds by itself.
extern "C" __global__ void __launch_bounds__(kThreads) fastnoise_sums(const SamplerParams p) {
  const Team team(p, p.parts);
  const Sums sums(p, team.row);
  Sums::Part& own = sums.parts[team.item % p.parts];
  const auto weight = [&](u64 k) { return read_weight(p, team.row * p.n + k); };
  const auto larger = [](double a, double b) { return a > b ? a : b; };
  const bool is_whole = p.parts == 1;

  double largest = 0;
  bool valid = true;
  if (p.phase == 0) {
    for (u64 k = team.begin + team.member; k < team.end; k += team.size) {
      valid &= is_valid(weight(k)), largest = larger(weight(k), largest);
    }
    largest = team.reduce(largest, larger);
  }
  for (u64 part = 0; p.phase && part < p.parts; ++part) {
    largest = larger(sums.parts[part].largest, largest);
  }
  require_weights(valid && !(team.leads && (is_whole || p.phase) && largest == 0));
  if (!is_whole && p.phase == 0) {
    if (team.leads) own.largest = largest;
    return;
  }

  const int power = 62 - (64 - __clzll(i64(p.n - 1))) - exponent(largest);
  u64 bound = 0;
  if (p.phase < 2) {
    const Share rough(power);
    for (u64 k = team.begin + team.member; k < team.end; k += team.size) bound += rough(weight(k));
    bound = team.sum(bound);
  }
  if (p.phase == 1) {
    if (team.leads) own.rough = bound;
    return;
  }
  for (u64 part = 0; p.phase && part < p.parts; ++part) bound += sums.parts[part].rough;

  // Here each member takes neighbouring weights.
  const Share share(power + 63 - exponent(double(i64(bound + p.n))));
  const u64 each = (team.end - team.begin + team.size - 1) / team.size;
  const u64 from = min(team.begin + team.member * each, team.end), to = min(from + each, team.end);
  u64 sum = 0;
  for (u64 k = from; k < to; ++k) sum += share(weight(k));
  const u64 total = team.sum(sum);
  u64 before = team.sum_before(sum);
  if (p.scratch) {
    for (u64 k = from; k < to; ++k) sums.running[k] = before += share(weight(k));
    if (team.leads) own.total = total;
    return;
  }
  for (u64 sample = 0; sample < p.count; ++sample) {
    u64 point = point_of(p, team.row, sample, total) - before, k = from;
    if (point >= sum) continue;  // It lies among another member's weights.
    for (; point >= share(weight(k)); ++k) point -= share(weight(k));
    reinterpret_cast<u64*>(p.out)[team.row * p.count + sample] = k;
  }
}

// A thread for each sample: it draws a point below the row's sum, and finds the weight that has it.
extern "C" __global__ void __launch_bounds__(kThreads) fastnoise_search(const SamplerParams p) {
  const u64 sample = u64(blockIdx.x) * blockDim.x + threadIdx.x, row = sample / p.count;
  if (row >= p.rows) return;
  const Sums sums(p, row);
  u64 total = 0, part = 0;
  for (u64 each = 0; each < p.parts; ++each) total += sums.parts[each].total;
  u64 point = point_of(p, row, sample % p.count, total);
  for (; part + 1 < p.parts && point >= sums.parts[part].total; ++part) {
    point -= sums.parts[part].total;
  }
  const u64 length = (p.n + p.parts - 1) / p.parts;
  u64 low = part * length, high = min(low + length, p.n) - 1;
  while (low < high) {
    const u64 middle = (low + high) / 2;
    if (sums.running[middle] > point) high = middle;
    else low = middle + 1;
  }
  reinterpret_cast<u64*>(p.out)[sample] = low;
}

}  // namespace fastnoise

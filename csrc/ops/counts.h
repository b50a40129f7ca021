// Poisson and binomial counts, in float64 for every dtype. A small mean takes a search through the
// distribution function, and a larger one takes rejection from a rounded logistic distribution.
#pragma once

#include "variate.h"

namespace fastnoise {
namespace {

// With `has_trials` the counts are binomial, and otherwise Poisson's.
template <bool has_trials>
struct Counts : Variate {
  static constexpr u32 kAttempts = 32, kSteps = 64;  // kSteps is the most that a search takes.
  static constexpr bool kSearches = true;
  FASTNOISE_INLINE constexpr Dtype working(Dtype) { return kFloat64; }
  enum { kHighest };

  // docs/stream.md fixes these numbers.
  static constexpr double kSearchedBelow = 12.566;  // A smaller mean takes the search.
  // More than all of a search's rounding errors, so that it ends before its terms vanish.
  static constexpr double kSearchMargin = 0x1p-43;
  // The logistic proposal's scale is about the standard deviation over 4 * kSharpness.
  static constexpr double kSharpness = 0.39;
  // A count's chance is at most (kHat + kHatSlope * tau) times its proposal's, as `attempt` scales
  // them. This is the constant of the rejection method.
  static constexpr double kHat = 4.24, kHatSlope = 1.2;
  static constexpr double kStirlingAtZero = 0.07236494292470008;  // ln(pi) / 2 - 1 / 2.

  // One element's distribution. A binomial counts the rarer outcome, whose chance is p. If that is
  // failure, its uniform is mirrored too, so that the count does not jump at a chance of 0.5.
  struct Law {
    double n, p, mean;
    bool mirrored;

    FASTNOISE_METHOD bool is_searched() const { return mean < kSearchedBelow; }

    FASTNOISE_METHOD double first_uniform(const u32 (&words)[4]) const {
      const double u = uniform(words[0], words[1]);
      return mirrored ? 1 - u : u;
    }

    FASTNOISE_METHOD double result(double k, const double* c) const {
      k = mirrored ? n - k : k;
      return k > c[kHighest] ? c[kHighest] : k + 0.0;
    }
  };

  FASTNOISE_INLINE double uniform(u32 high, u32 low) {
    return bit_cast<double>(Format<double>::kOne | u64(high) << 20 | low >> 12) - (1 - 0x1p-53);
  }

  // `rest` is what the uniform has left and `term` is the last chance, both times count!.
  struct Search {
    double rest, term, count, factor, slope;
  };

  FASTNOISE_INLINE Search start(const u32 (&words)[4], const Law& law) {
    const double odds = has_trials ? quotient(law.p, 1 - law.p) : 0;
    const double term =
        exponential(has_trials ? law.n * logarithm(1 - law.p, -law.p).value : -law.mean);
    const double rest = law.first_uniform(words) * (1 - kSearchMargin) - term;
    return {rest, term, 0, has_trials ? law.n * odds : law.mean, odds};
  }

  // Step k, from 1. It changes nothing that matters once `rest` is not positive.
  FASTNOISE_INLINE void step(Search& s, double k) {
    s.count = s.rest > 0 ? k : s.count;
    s.term = s.rest > 0 ? s.term * (has_trials ? s.factor - (k - 1) * s.slope : s.factor) : 0;
    s.rest = s.rest * k - s.term;
  }

  // The logarithm of Poisson's chance of k = mean + distance, times sqrt(2 pi mean). Its terms are
  // no larger than the result, so they do not cancel at a huge mean.
  FASTNOISE_INLINE double log_chance(double k, double distance, double mean) {
    const double x = k + 0.5, excess = distance + 0.5, inverse = quotient(1.0, mean);
    const Logarithm<double> log = logarithm(x * inverse, excess * inverse);
    const double deviance =
        log.is_near_one() ? excess * log.s + x * log.rest : x * log.value - excess;
    const double r = quotient(1.0, x), q = r * r;
    // Stirling's series for the factorial, in powers of 1 / x. It is of no use at k = 0.
    const double series = 1.0 / 24 + q * (-7.0 / 2880 + q * (31.0 / 40320 - q * (127.0 / 215040)));
    return (k == 0 ? kStirlingAtZero : r * series) - deviance;
  }

  FASTNOISE_INLINE double attempt(const Noise<double>& noise, const Law& law, const double* c) {
    const double variance = has_trials ? law.mean * (1 - law.p) : law.mean;
    const double tau = kSharpness * reciprocal_root<double, 2>(variance);
    const double width = 4 * (tau + tau * atanh_rest(tau));  // Of a count, in logits.
    const double u = law.first_uniform(noise.words[0]), odds = quotient(u, 1 - u);
    const double base = floor(law.mean), fraction = law.mean - base;
    const double centre = fraction + (law.p * 0.5 - 0.25);
    const double j = floor(quotient(logarithm(odds, odds - 1).value, width) + (centre + 0.5));
    const double k = base + j, w = exponential(-fabs(j - centre) * width);
    double log = log_chance(k, j - fraction, law.mean);
    if (has_trials) log += log_chance(law.n - k, fraction - j, law.n - law.mean);
    const double v = uniform(noise.words[0][2], noise.words[0][3]), lean = tau * (1 - w);
    const bool is_under =
        v * (kHat + kHatSlope * tau) * w < exponential(log) * ((1 + w) * (1 + w) - lean * lean);
    return unless_rejected((k >= 0) & (!has_trials | (k <= law.n)) & is_under, law.result(k, c));
  }
};

struct Poisson : Counts<false> {
  static constexpr char kName[] = "poisson";
  static constexpr u64 kSalt = 0x23F1449DD2F766FC;
  static constexpr int kInputs = 1;

  FASTNOISE_INLINE Law law(double rate, double) { return {0, 0, rate, false}; }

  FASTNOISE_INLINE double attempt(const Noise<double>& noise, double rate, double,
                                  const double* c) {
    return Counts::attempt(noise, law(rate, 0), c);
  }

  FASTNOISE_INLINE void check(double rate, double, const double*) {
    assert_on_gpu(is_parameter(rate), "fastnoise: a rate is negative, infinite or NaN");
  }
};

struct Binomial : Counts<true> {
  static constexpr char kName[] = "binomial";
  static constexpr u64 kSalt = 0x977A70E7C53A7250;
  static constexpr int kInputs = 2;
  enum { kIsLenient = kHighest + 1 };  // 1 for torch's own operator, which checks nothing.

  // As in torch, a count is rounded down, and a count or a prob of 0 or less gives 0 whatever the
  // other is. A prob over 1 counts as 1, and any other NaN gives NaN.
  FASTNOISE_INLINE Law law(double count, double prob) {
    const bool is_none = (count <= 0) | (prob <= 0);
    const double chance = is_none ? 0 : prob > 1 ? 1 : prob, n = is_none ? 0 : floor(count);
    const bool mirrored = chance > 0.5;
    const double p = mirrored ? 1 - chance : chance;
    return {n, p, n * p, mirrored};
  }

  FASTNOISE_INLINE double attempt(const Noise<double>& noise, double count, double prob,
                                  const double* c) {
    return Counts::attempt(noise, law(count, prob), c);
  }

  FASTNOISE_INLINE void check(double count, double prob, const double* c) {
    assert_on_gpu(c[kIsLenient] ||
                      (is_parameter(count) && count == floor(count) && prob >= 0 && prob <= 1),
                  "fastnoise: binomial needs a whole count that is not negative,"
                  " and 0 <= prob <= 1");
  }
};

}  // namespace
}  // namespace fastnoise

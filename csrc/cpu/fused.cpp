// Fused multiply-add in software. It relies on rounding to odd: an inexact result is truncated, and
// its last bit set. If such a result has at least two bits more than the target type, rounding it
// to nearest gives the same as rounding the exact value once.
#include <algorithm>
#include <utility>

#include "../values.h"

namespace fastnoise {
namespace {

struct Exact {
  double rounded, error;
};

// TwoSum (Knuth): returns the rounded sum and its exact error.
Exact exact_sum(double a, double b) {
  const double sum = a + b, part = sum - a;
  return {sum, (a - (sum - part)) + (b - part)};
}

// TwoProduct (Dekker): returns the rounded product and its error, by splitting each factor into
// halves of 26 bits. The error is exact unless it underflows.
Exact exact_product(double a, double b) {
  const auto upper = [](double x) {
    const double spread = x * (0x1p27 + 1);
    return spread - (spread - x);
  };
  const double a1 = upper(a), a0 = a - a1, b1 = upper(b), b0 = b - b1, product = a * b;
  return {product, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0};
}

// a + b, rounded to odd.
double odd_sum(double a, double b) {
  const auto [sum, error] = exact_sum(a, b);
  if (!(fabs(error) > 0)) return sum;  // It is exact, or not finite.
  const u64 bits = bit_cast<u64>(sum), overshot = (bits ^ bit_cast<u64>(error)) >> 63;
  return bit_cast<double>((bits - overshot) | 1);
}

// The number (high * 2^64 + low) * 2^exponent.
struct Wide {
  u64 high, low;
  int exponent;

  // Shifts right until the exponent is `wanted`, rounding to odd.
  void raise_exponent_to(int wanted) {
    for (int left = std::min(wanted - exponent, 128), n; (n = std::min(left, 63)); left -= n) {
      low = high << (64 - n) | low >> n | u64(low << (64 - n) != 0);
      high >>= n;
    }
    exponent = wanted;
  }
  // Shifts left until the leading 1 is at this bit of `high`. The number must not be 0.
  Wide& lead_at(int bit) {
    for (; !(high >> bit); --exponent, low <<= 1) high = high << 1 | low >> 63;
    return *this;
  }
};

// abs(x), with its leading 1 at this bit of `high`.
Wide magnitude(double x, int bit) {
  const u64 bits = bit_cast<u64>(fabs(x));
  const int field = std::max(int(bits >> 52), 1), up = bit - 52;
  return Wide{(bits - (u64(field - 1) << 52)) << up, 0, field - 1075 - 64 - up}.lead_at(bit);
}

// a * b + c in 128-bit integers. It is slow, but right even where a step in doubles would overflow
// or underflow.
double in_integers(double a, double b, double c) {
  const auto finite = [](double x) { return fabs(x) <= DBL_MAX; };
  if (!finite(a) || !finite(b) || a == 0 || b == 0) return a * b + c;
  if (!finite(c)) return c + c;
  if (c == 0) return a * b;
  // The product and c each end in at least 20 zero bits. So aligning them drops bits only if their
  // exponents are too far apart for the sum to cancel, and rounding to odd is then safe.
  const Wide x = magnitude(a, 62), y = magnitude(b, 62);
  Wide sum{high_product(x.high, y.high), x.high * y.high, x.exponent + y.exponent + 128};
  Wide other = magnitude(c, 61);
  const int exponent = std::max(sum.exponent, other.exponent);
  sum.raise_exponent_to(exponent), other.raise_exponent_to(exponent);
  bool negative = (a < 0) != (b < 0);
  if (negative == (c < 0)) {
    sum.low += other.low;
    sum.high += other.high + (sum.low < other.low);
  } else {
    if (std::pair(sum.high, sum.low) < std::pair(other.high, other.low)) {
      std::swap(sum, other), negative = !negative;
    }
    sum.high -= other.high + (sum.low < other.low);
    sum.low -= other.low;
    if (!(sum.high | sum.low)) return 0;
  }
  const int last = std::max(sum.lead_at(62).exponent + 126 - 52, -1074);  // Of the last bit kept.
  sum.raise_exponent_to(last - 2);
  const u64 digits = (sum.low + 1 + (sum.low >> 2 & 1)) >> 2;
  const u64 bits = last > 971 ? 0x7FFull << 52 : (u64(last + 1074) << 52) + digits;
  return bit_cast<double>(bits | u64(negative) << 63);
}

}  // namespace

float fused_in_software(float a, float b, float c) { return float(odd_sum(double(a) * b, c)); }

// Boldo and Melquiond's method: adds the two exact errors with rounding to odd. An overflow at any
// step leaves the result infinite or NaN, and in_integers then takes over, as it does for
// underflow.
double fused_in_software(double a, double b, double c) {
  const Exact product = exact_product(a, b), sum = exact_sum(product.rounded, c);
  double rest = sum.error + product.error;
  // Rounding to odd matters only if the result could lie halfway between two doubles. For that
  // `rest` must have very few significant bits, so its low word is 0.
  if (!u32(bit_cast<u64>(rest))) rest = odd_sum(sum.error, product.error);
  const double result = sum.rounded + rest;
  if (fabs(product.rounded) > 0x1p-960 && fabs(result) <= DBL_MAX) return result;
  return in_integers(a, b, c);
}

}  // namespace fastnoise

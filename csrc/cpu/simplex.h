// The last steps of a small Dirichlet draw in one call, since each costs more to start than to do.
#pragma once

#include <algorithm>
#include <limits>

#include "../ops/gamma.h"
#include "ieee.h"

namespace fastnoise {
namespace {

// Turns rows of n logarithms of Gamma values, which it overwrites, into rows that sum to 1. It does
// what `on_simplex` in fastnoise/_operations/gamma.py does with Weights, Normalise and reductions.
template <class Stored>
void to_simplex(double* logs, u64 count, u64 n, Stored* out) {
  using Limits = std::numeric_limits<Stored>;
  const IeeeMode mode;
  int room = 62;  // The bits of a weight, such that a row's sum fits in an i64.
  while (n > 1ull << (62 - room)) --room;
  const double greatest = double(1ll << room);
  constexpr double kBounds[] = {Limits::min(), 1 - double(Limits::epsilon()) / 2};
  for (double* row = logs; row < logs + count; row += n, out += n) {
    if (std::any_of(row, row + n, [](double log) { return log != log; })) {
      std::fill_n(out, n, Limits::quiet_NaN());
      continue;
    }
    const double top = *std::max_element(row, row + n);
    for (u64 k = 0; k < n; ++k) row[k] = Weights::attempt({}, row[k], top, &greatest);
    i64 sum = 0, fractions = 0;
    for (u64 k = 0; k < n; ++k) {
      const i64 whole = i64(row[k]);
      sum += whole, fractions += i64((row[k] - double(whole)) * greatest);
    }
    if (n > 32) sum += fractions >> room;
    for (u64 k = 0; k < n; ++k) {
      out[k] = Stored(Normalise::attempt({}, row[k], double(sum), kBounds));
    }
  }
}

}  // namespace
}  // namespace fastnoise

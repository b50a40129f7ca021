// Looks one value up in the normal's or the exponential's table. cpu.h has their layouts.
#pragma once

#include "../values.h"
#include "cpu.h"

namespace fastnoise {
namespace {

// The float32 table that has rows for both signs of t, so that no sign need be put back.
template <Table table>
FASTNOISE_INLINE const auto& by_sign() {
  static_assert(table != kNoTable);
  return table == kNormalTable ? tables.by_sign : tables.exponential_by_sign;
}

template <Table table>
FASTNOISE_INLINE const float* row_of(float t) {
  return by_sign<table>()[(bit_cast<u32>(t) >> 20) - kFirstRow32];
}

template <Table table>
FASTNOISE_INLINE float look_up(float t) {
  const float* const row = row_of<table>(t);
  return fused(fused(fused(row[3], t, row[2]), t, row[1]), t, row[0]);
}

template <Table table>
FASTNOISE_INLINE double look_up(double t) {
  if constexpr (table == kNormalTable) return quantile(t, tables.f64[table_row(t)]);
  if constexpr (table == kExponentialTable) {
    return polynomial(t, tables.exponential64[exponential_row(t)]);
  }
}

}  // namespace
}  // namespace fastnoise

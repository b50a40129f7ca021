// The steps of a multinomial draw that need no noise. docs/stream.md defines them.
#pragma once

#include "../job.h"

namespace fastnoise {

// A contiguous matrix at the address `input`: `rows` rows of `n` elements, both at least 1.
struct Rows {
  u64 input, rows, n;
  u64 size;           // Of an element of the input, in bytes.
  u64 output, count;  // Where each row's `count` int64 results go.
  int threads;
};

// The input holds float or double weights. Returns the first row that has a negative, infinite or
// NaN one, or fewer than `count` positive ones, or else `rows`. There is no output.
u64 first_refused(const Rows& job);

// The indices of the highest int64 scores, in descending order, with ties in order of index. The
// bits of doubles that are not negative serve as well.
void winners(const Rows& job);

// Sampling with replacement. The input holds weights that first_refused accepts. The output holds
// the points of a Choice draw (ops/multinomial.h) with a sum of 2^64 - 1, from which each sample's
// 64 random bits can be recovered. Replaces each point by the category that those bits select.
void choose(const Rows& job);

}  // namespace fastnoise

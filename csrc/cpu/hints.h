// Hints to the compiler's vectoriser and inliner. None of them changes a value.
#pragma once

// Put before a loop whose output is either apart from its input, or the very same elements. It can
// then be vectorised with no check for overlap.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"  // Some of those loops are better left scalar.
#define FASTNOISE_ELEMENTWISE \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(4) interleave_count(1)")
#elif defined(__GNUC__)
#define FASTNOISE_ELEMENTWISE _Pragma("GCC ivdep")
#else
#define FASTNOISE_ELEMENTWISE __pragma(loop(ivdep))
#endif

// Put before a loop that clang would slow down by vectorising it with gathers, or by unrolling it.
#if defined(__clang__)
#define FASTNOISE_IN_ORDER _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define FASTNOISE_IN_ORDER
#endif

// Keeps one copy of a large function that every kernel calls. Inlined copies would slow the build.
#if defined(__clang__)
#define FASTNOISE_ONCE __attribute__((noinline))
#elif defined(__GNUC__)
#define FASTNOISE_ONCE __attribute__((noinline, noclone))
#else
#define FASTNOISE_ONCE __declspec(noinline)
#endif

// Put after the parameters of a lambda that must be inlined, however often it is called.
#if defined(__GNUC__)
#define FASTNOISE_LAMBDA __attribute__((always_inline))
#else
#define FASTNOISE_LAMBDA
#endif

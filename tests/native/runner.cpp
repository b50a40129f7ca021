// Runs the CPU back end's jobs in a process of its own, so that a build for another architecture,
// or under sanitizers, faces the same tests. Usage: runner PATH [replay | fused].
// tests/native/remote.py is its peer.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vector>

#include "../../csrc/cpu/fused.h"
#include "../../csrc/cpu/threads.h"
#include "../../csrc/replay/replay.h"

using namespace fastnoise;

static void read_into(void* out, size_t bytes) {
  if (fread(out, 1, bytes, stdin) != bytes) exit(0);
}

template <class T = u64>
static T next() {
  T value;
  read_into(&value, sizeof value);
  return value;
}

// Each range gets an allocation that ends where it does, and keeps its alignment.
struct Range {
  u64 address = next(), bytes = next();
  void* block = nullptr;
  char* data() const { return static_cast<char*>(block) + address % 64; }
};

// The opposite of IeeeMode, which the kernels must undo.
static void flush_subnormals() {
#if FASTNOISE_X86
  _mm_setcsr(_mm_getcsr() | 0x8040);
#else
  __asm__ volatile("msr fpcr, %0" : : "r"(1ull << 24));
#endif
}

static int replay_once(const Path& path) {
  const int threads = int(next());
  replay::Launch launch{
      0, next(), next(), next(), next(), next<double>(), next<double>(), next() != 0};
  std::vector<char> out(launch.count * (launch.wide ? 8 : 4));
  launch.address = u64(out.data());
  replay::fill(path, launch, threads);
  return fwrite(out.data(), 1, out.size(), stdout) != out.size();
}

template <class Real>
static int fuse_all() {
  for (;;) {
    const Real a = next<Real>(), b = next<Real>(), c = next<Real>(), result = fused(a, b, c);
    fwrite(&result, sizeof result, 1, stdout);
  }
}

int main(int argc, char** argv) {
  const Path* path = nullptr;
#if defined(EMULATED_AVX512)
  if (!strcmp(argv[1], "avx512")) path = &avx512_path;
#endif
  for (auto each = paths(); *each && !path; ++each) {
    if (!strcmp((*each)->name, argv[1])) path = *each;
  }
  if (!path) return 2;
  if (argc > 2 && !strcmp(argv[2], "fused")) {
    return next() == 8 ? fuse_all<double>() : fuse_all<float>();
  }
  if (argc > 2) return replay_once(*path);
  std::vector<char> files(kTableBytes);
  read_into(files.data(), files.size());
  set_tables(files.data());
  flush_subnormals();

  for (;;) {
    std::vector<Range> ranges;
    for (u64 n = next(); n; --n) {
      Range& range = ranges.emplace_back();
      if (posix_memalign(&range.block, 64, range.address % 64 + range.bytes)) return 3;
      read_into(range.data(), range.bytes);
    }
    const auto moved = [&](u64 address) -> u64 {
      for (const Range& range : ranges) {
        if (address - range.address < range.bytes) {
          return u64(range.data()) + address - range.address;
        }
      }
      return 0;
    };
    const u32 op = u32(next());
    const Dtype dtype = Dtype(next());
    const int threads = int(next());
    Draw draw{next<Key>(), moved(next()), {}};
    for (u64& integer : draw.integers) integer = next();
    if (const u64 terms = moved(draw.integers[0])) draw.integers[0] = terms;
    const Dtype working = Dtype(next());
    for (int k = 0; k < kConstants; ++k) {
      const IeeeMode mode;
      draw.set(working, k, next<double>());
    }
    std::vector<Span> spans(next());
    for (Span& span : spans) span = {moved(next()), next(), next()};
    View view{spans[0].address, spans[0].start, {moved(next()), moved(next())},
              i32(next()),      i32(next()),    {}};
    read_into(view.dims, view.ndim * sizeof(Dim));
    draw.to_input = view.operands[0] - view.address;
    if (view.ndim) fill(*path, op, dtype, draw, view, threads);
    else fill(*path, op, dtype, draw, spans.data(), spans.size(), threads);
    for (const Range& range : ranges) {
      fwrite(range.data(), 1, range.bytes, stdout);
      free(range.block);
    }
    fflush(stdout);
  }
}

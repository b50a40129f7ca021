#include "threads.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace fastnoise {
namespace {

using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);

#if defined(__linux__)
// The kernel marks a process that has forked and not called exec with flag 0x40.
bool was_forked() {
  char line[512] = {};
  FILE* file = fopen("/proc/self/stat", "r");
  if (!file) return true;
  const char* fields = fgets(line, sizeof line, file) ? strrchr(line, ')') : nullptr;
  fclose(file);
  unsigned flags = 0x40;
  if (fields) sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & 0x40;
}

// torch's own OpenMP pool, whose threads are already awake. It is looked up and not linked, so
// there is never a second runtime. In a forked child its threads are gone and it would hang.
Parallel pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });
  return was_forked() ? nullptr : reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}();
#else
const Parallel pool = nullptr;
#endif

struct Work {
  RangeBody body;
  const void* context;
  u64 count, share;
  std::atomic<u64> next{0};
};

void take_shares(void* argument) {
  Work& work = *static_cast<Work*>(argument);
  for (u64 begin; (begin = work.next.fetch_add(work.share)) < work.count;) {
    work.body(work.context, begin, std::min(begin + work.share, work.count));
  }
}

}  // namespace

void share_out(int threads, u64 count, u64 weight, RangeBody body, const void* context) {
  // Starting a thread costs far more than waking one.
  const u64 worth = count * weight / (pool ? kSerialElements / 2 : kSerialElements * 8);
  if (worth < 2) return body(context, 0, count);
  const u64 workers = std::min(u64(threads), worth);
  // Several shares each even out a slow core. Multiples of 1024 elements keep stores aligned.
  const u64 unit = std::max<u64>(1024 / weight, 1);
  Work work{body, context, count, (count / (workers * 8) / unit + 1) * unit};
  // A team of another size than torch's would make the runtime stop and start threads.
  if (pool) return pool(take_shares, &work, unsigned(threads), 0);
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < workers) helpers.emplace_back(take_shares, &work);
  } catch (const std::exception&) {
    // The threads that did start take the remaining shares.
  }
  take_shares(&work);
  for (std::thread& helper : helpers) helper.join();
}

void advise_huge_pages([[maybe_unused]] u64 address, [[maybe_unused]] u64 bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < 1 << 22) return;
  const u64 skip = -address % u64(sysconf(_SC_PAGESIZE));
  if (bytes > skip) madvise(reinterpret_cast<void*>(address + skip), bytes - skip, MADV_HUGEPAGE);
#endif
}

}  // namespace fastnoise

#include "threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>

#if defined(_WIN32)
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <pthread.h>
#endif
#if defined(__linux__)
#include <dlfcn.h>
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
Parallel openmp = [] {
  pthread_atfork(nullptr, nullptr, [] { openmp = nullptr; });
  return was_forked() ? nullptr : reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}();
#else
const Parallel openmp = nullptr;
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

// Threads of our own, for where torch's cannot be had. A pool is never destroyed and its threads
// are never joined, so the process can end, or fork, whatever they are doing.
class Pool {
 public:
  // Null if memory is short.
  static Pool* get() {
    Pool* pool = current_;
    if (pool) return pool;
#if defined(_WIN32)
    HMODULE self;  // The threads' code must never be unloaded.
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       reinterpret_cast<LPCWSTR>(&current_), &self);
#endif
    Pool* const fresh = new (std::nothrow) Pool;
    if (current_.compare_exchange_strong(pool, fresh)) return fresh;
    delete fresh;
    return pool;
  }

  // A child has none of the threads, and the mutex may be held, so it starts afresh.
  static void forget() { current_ = nullptr; }

  // The caller works too, and waits only for helpers that have begun. So it never depends on a
  // thread that could not start, or that is busy with another caller's work.
  void run(Work& work, u64 helpers) {
    Offer offer{work, helpers};
    std::unique_lock<std::mutex> lock(mutex_);
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
    }
    offer.next = offers_, offers_ = &offer;
    lock.unlock();
    for (u64 i = 0; i < helpers; ++i) offered_.notify_one();
    take_shares(&work);
    lock.lock();
    Offer** link = &offers_;
    while (*link != &offer) link = &(*link)->next;
    *link = offer.next;
    finished_.wait(lock, [&] { return !offer.busy; });
  }

 private:
  struct Offer {
    Work& work;
    u64 vacant, busy = 0;  // Helpers that may yet join, and those at work.
    Offer* next = nullptr;
  };

  void serve() {
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      Offer* offer = offers_;
      while (offer && !offer->vacant) offer = offer->next;
      if (!offer) {
        offered_.wait(lock);
        continue;
      }
      --offer->vacant, ++offer->busy;
      lock.unlock();
      take_shares(&offer->work);
      lock.lock();
      offer->vacant = 0;  // No share is left.
      if (!--offer->busy) finished_.notify_all();
    }
  }

  static inline std::atomic<Pool*> current_{nullptr};
  std::mutex mutex_;
  std::condition_variable offered_, finished_;
  Offer* offers_ = nullptr;
  u64 threads_ = 0;
};

#if !defined(_WIN32)
[[maybe_unused]] const int forks_are_watched = pthread_atfork(nullptr, nullptr, Pool::forget);
#endif

}  // namespace

void share_out(int threads, u64 count, u64 weight, RangeBody body, const void* context) {
  // OpenMP's threads are awake, and ours sleep.
  const u64 worth = count * weight / (openmp ? kSerialElements / 2 : kSerialElements * 2);
  if (worth < 2) return body(context, 0, count);
  const u64 workers = std::min(u64(threads), worth);
  // Several shares each even out a slow core. Multiples of 1024 elements keep stores aligned.
  const u64 unit = std::max<u64>(1024 / weight, 1);
  Work work{body, context, count, (count / (workers * 8) / unit + 1) * unit};
  // A team of another size than torch's would make the runtime stop and start threads.
  if (openmp) return openmp(take_shares, &work, unsigned(threads), 0);
  if (Pool* const pool = Pool::get()) return pool->run(work, workers - 1);
  take_shares(&work);
}

void advise_huge_pages([[maybe_unused]] u64 address, [[maybe_unused]] u64 bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < 1 << 22) return;
  const u64 skip = -address % u64(sysconf(_SC_PAGESIZE));
  if (bytes > skip) madvise(reinterpret_cast<void*>(address + skip), bytes - skip, MADV_HUGEPAGE);
#endif
}

}  // namespace fastnoise

// Spreads a CPU draw over threads: torch's OpenMP threads on Linux, or else a pool of our own.
//
// torch's stable torch_parallel_for cannot replace this. On Linux it runs on GNU OpenMP, whose
// threads do not survive a fork: if the parent has used them, the child waits for them forever.
// torch's own draws use one thread and so work in such a child, and ours must too. We would still
// need the check for a fork, the lookup of OpenMP to stop its threads, and a pool for that child.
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

// GOMP_parallel, which a compiler calls for `#pragma omp parallel`: each thread runs the function.
using RunOnOpenMp = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

#if defined(__linux__)
// Whether this process was forked before this library was loaded, which no fork handler of ours
// could see. Linux flags a process from its fork until it calls exec. If in doubt, it says yes.
bool was_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  char line[512] = {};
  FILE* file = fopen("/proc/self/stat", "r");
  if (!file) return true;
  const char* after_name = fgets(line, sizeof line, file) ? strrchr(line, ')') : nullptr;
  fclose(file);
  unsigned flags = kForkedWithoutExec;
  if (after_name) sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

// The OpenMP that torch has loaded, or null where it is absent or could hang. Its threads are still
// awake from torch's last operator. Linking OpenMP instead could load a second copy of it.
RunOnOpenMp openmp = []() -> RunOnOpenMp {
  static const auto stop_threads =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (!stop_threads || was_forked()) return nullptr;
  // A draw starts these threads where torch's draw would not have. Unless they are stopped before
  // a fork, torch's own operators hang in the child. The next parallel work starts them again.
  constexpr int kKeepSettings = 1;  // omp_pause_soft
  const auto before_fork = [] { stop_threads(kKeepSettings); };
  const auto in_child = [] { openmp = nullptr; };
  pthread_atfork(before_fork, nullptr, in_child);
  return reinterpret_cast<RunOnOpenMp>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}();
#else
const RunOnOpenMp openmp = nullptr;
#endif

// The items [0, count), which threads claim one chunk at a time.
struct Work {
  RangeBody body;
  const void* context;
  u64 count, chunk;
  std::atomic<u64> next{0};  // The first item that no thread has claimed.
};

// Every thread runs this on the same Work, until no chunk is left.
void run_chunks(void* argument) {
  Work& work = *static_cast<Work*>(argument);
  for (u64 begin; (begin = work.next.fetch_add(work.chunk)) < work.count;) {
    work.body(work.context, begin, std::min(begin + work.chunk, work.count));
  }
}

// Worker threads that start at first need and sleep between draws. Several callers may use them at
// once. The pool is never destroyed and its threads are never joined, so the process can exit or
// fork while they work.
class Pool {
 public:
  // The process's pool, which the first call makes. Null if there is no memory for it.
  static Pool* get() {
    Pool* pool = current_;
    if (pool) return pool;
#if defined(_WIN32)
    HMODULE self;  // Pins this DLL, since the workers would crash if their code were unloaded.
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                       reinterpret_cast<LPCWSTR>(&current_), &self);
#endif
    Pool* const fresh = new (std::nothrow) Pool;
    if (current_.compare_exchange_strong(pool, fresh)) return fresh;
    delete fresh;  // Another thread made one first.
    return pool;
  }

  // Runs in a forked child, which has none of the workers and may have inherited a locked mutex.
  // Its next draw makes a new pool.
  static void abandon() { current_ = nullptr; }

  // Does the work on the calling thread and on up to `workers` others. The caller waits only for
  // workers that have joined in, so it finishes even if all of them are busy or failed to start.
  void run(Work& work, u64 workers) {
    Task task{work, workers};
    std::unique_lock<std::mutex> lock(mutex_);
    try {
      for (; started_ < workers; ++started_) std::thread([this] { worker_loop(); }).detach();
    } catch (const std::exception&) {  // The system allows no more threads, so fewer do the work.
    }
    task.next = tasks_, tasks_ = &task;
    lock.unlock();
    for (u64 i = 0; i < workers; ++i) task_added_.notify_one();
    run_chunks(&work);
    lock.lock();
    Task** link = &tasks_;  // The task leaves the list, so that no more workers join it.
    while (*link != &task) link = &(*link)->next;
    *link = task.next;
    task_done_.wait(lock, [&] { return !task.running; });
  }

 private:
  // One call of `run`. It lives on the caller's stack, and `mutex_` guards its counts and link.
  struct Task {
    Work& work;
    u64 wanted;       // How many more workers may join.
    u64 running = 0;  // How many have joined and not yet finished.
    Task* next = nullptr;
  };

  void worker_loop() {
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      Task* task = tasks_;
      while (task && !task->wanted) task = task->next;
      if (!task) {
        task_added_.wait(lock);
        continue;
      }
      --task->wanted, ++task->running;
      lock.unlock();
      run_chunks(&task->work);
      lock.lock();
      task->wanted = 0;  // Every chunk has been claimed, so another worker would find none.
      if (!--task->running) task_done_.notify_all();
    }
  }

  static inline std::atomic<Pool*> current_{nullptr};
  std::mutex mutex_;
  std::condition_variable task_added_, task_done_;
  Task* tasks_ = nullptr;  // A linked list, the newest first.
  u64 started_ = 0;        // The number of worker threads.
};

#if !defined(_WIN32)
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, Pool::abandon);
#endif

}  // namespace

void run_in_parallel(int threads, u64 count, u64 weight, RangeBody body, const void* context) {
  // The fewest elements that repay a thread. Ours must be woken first, so they need more.
  const u64 per_thread = openmp ? kSerialElements / 2 : kSerialElements * 2;
  const u64 useful = std::min(u64(threads), count * weight / per_thread);
  if (useful < 2) return body(context, 0, count);
  // With about eight chunks for each thread, the others make up for a slow one. A chunk is a
  // multiple of 1024 elements, which keeps the stores aligned.
  const u64 unit = std::max<u64>(1024 / weight, 1);
  Work work{body, context, count, (count / (useful * 8) / unit + 1) * unit};
  // OpenMP gets torch's number of threads, since any other would make it stop and start some.
  if (openmp) return openmp(run_chunks, &work, unsigned(threads), 0);
  if (Pool* const pool = Pool::get()) return pool->run(work, useful - 1);
  run_chunks(&work);
}

void advise_huge_pages([[maybe_unused]] u64 address, [[maybe_unused]] u64 bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < 1 << 22) return;  // Less than two huge pages.
  const u64 skip = -address % u64(sysconf(_SC_PAGESIZE));  // madvise starts at a page boundary.
  if (bytes > skip) madvise(reinterpret_cast<void*>(address + skip), bytes - skip, MADV_HUGEPAGE);
#endif
}

}  // namespace fastnoise

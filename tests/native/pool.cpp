// Drives the thread pool, which Linux too uses without OpenMP. Usage: pool [fork].
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "../../csrc/cpu/threads.h"

using namespace fastnoise;

static void require(bool condition, const char* otherwise) {
  if (!condition) fputs(otherwise, stderr), _exit(1);
}

static std::atomic<int> threads_seen{0};

// With `meet`, no chunk ends until that many threads have one.
static void job(int threads, int meet = 0) {
  std::vector<int> visits(100);
  std::atomic<int> arrived{0}, inside{0};
  parallel_for(threads, visits.size(), 1 << 20, [&](u64 begin, u64 end) {
    [[maybe_unused]] thread_local const int number = threads_seen++;
    require(++inside <= threads, "too many threads");
    for (++arrived; arrived < meet;) std::this_thread::yield();
    for (u64 i = begin; i < end; ++i) ++visits[i];
    --inside;
  });
  require(std::count(visits.begin(), visits.end(), 1) == 100, "an item was not done once");
}

int main(int argc, char**) {
  alarm(100);
  for (int i = 0; i < 20; ++i) job(4, 4);
  require(threads_seen == 4, "the threads were not kept");

  // These are still drawing during the forks, and when the process ends.
  static std::atomic<int> done{0};
  for (int caller = 0; caller < 3; ++caller) {
    std::thread([caller] {
      for (;; ++done) job(2 + 2 * caller);
    }).detach();
  }
  for (int i = 1; i <= 10; ++i) {
    while (done < 100 * i) job(3);
    if (argc == 1) continue;
    if (fork() == 0) {
      alarm(100);
      job(3, 3);
      exit(0);
    }
    int status;
    require(wait(&status) > 0 && status == 0, "a child failed");
  }
}

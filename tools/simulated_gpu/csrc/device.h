// The simulated GPUs' memory, streams and graphs. runtime.cpp and driver.cpp put CUDA's two C
// interfaces on them, and operators.cpp runs torch's operators on them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <atomic>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

namespace simulated {

constexpr int kDevices = 2, kArch = 90;
constexpr size_t kMemoryBytes = size_t(8) << 30, kMostSharedBytes = 227 << 10;

// How many of the devices CUDA_VISIBLE_DEVICES shows. As with CUDA, it is read once, at the start.
int device_count();
inline bool is_device(int device) { return 0 <= device && device < device_count(); }
// By default 2 and 1, so that the devices' launches differ. The variable
// SIMULATED_GPU_MULTIPROCESSORS may list other numbers.
int multiprocessors(int device);

// Nothing is mapped at a device address, so the host crashes if it reads one, as it would with a
// GPU. Each device has a range of addresses, and the bytes themselves lie kToHost higher.
constexpr uintptr_t kFirstAddress = 0x200000000000, kRange = 1ull << 40, kToHost = 1ull << 44;
int device_of(const void* address);  // -1 for the host's memory.
char* bytes_at(const void* address);
void* allocate(int device, size_t bytes);  // Null if the device is full.
void release(void* address);
size_t bytes_in_use(int device);
void pin(const void* address, size_t bytes);
void unpin(const void* address);
bool is_pinned(const void* address);

using Work = std::function<int()>;  // It returns one of CUDA's error codes.
using Graph = std::vector<Work>;

struct Capture {
  unsigned long long id;
  int mode;  // A cudaStreamCaptureMode.
  std::thread::id thread;
  Graph* graph = new Graph;
  bool open = true, invalidated = false;
};

// Work is done as soon as it is submitted, unless the stream is being captured or is held.
// torch.cuda._sleep holds a stream, whose work then stays in the queue until something waits for it.
struct Stream {
  int device;
  Capture* last_capture = nullptr;
  bool held = false;
  std::deque<Work> queue = {};

  Capture* capture() const { return last_capture && last_capture->open ? last_capture : nullptr; }
  bool defers() const { return held || capture(); }
  int submit(Work work);
  int run_queue(const bool* until = nullptr);  // All of it, or until the flag has been set.
};

Stream& new_stream();              // On the current device.
Stream& stream_of(void* handle);   // The default streams' handles mean the current device's.
std::vector<Stream*> all_streams();

struct Context {  // Each device has only its primary one.
  int device;
  bool active = false;
};
extern Context contexts[kDevices];

struct PerThread {
  Context* contexts[16];  // A stack, whose top is the current context, or null.
  int top, last_error, capture_mode;
  // In a dry run torch's host code runs as usual, but its launches and copies do nothing.
  bool dry_run, dry_run_read_back;

  Context*& context() { return contexts[top]; }
};
PerThread& this_thread();
int current_device();
int start_context();  // As the runtime does on first use. Returns the current device.

int device_attribute(int attribute, int device);  // By its CUdevice_attribute.

extern std::atomic<long> launches, waits;

}  // namespace simulated

#include "device.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>

namespace simulated {
namespace {

// None of these is ever destroyed, since torch frees memory while the process exits.
auto& mutex = *new std::mutex;
auto& allocations = *new std::map<uintptr_t, size_t>;
auto& pinned = *new std::map<uintptr_t, size_t>;
auto& streams = *new std::vector<Stream*>{new Stream{0}, new Stream{1}};  // The default ones first.
Stream* const default_streams[kDevices] = {streams[0], streams[1]};
size_t used[kDevices], next_offset[kDevices];

// A child process inherits this library, but may have been given a PYTHONPATH of its own.
[[gnu::constructor]] void keep_startup_folder_on_python_path() {
  const char *folder = getenv("SIMULATED_GPU_STARTUP"), *path = getenv("PYTHONPATH");
  if (!folder || (path && strstr(path, folder))) return;
  setenv("PYTHONPATH", path && *path ? (std::string(folder) + ":" + path).c_str() : folder, true);
}

// The numbers in a variable of the environment, up to the first entry that is not one.
std::vector<int> numbers_in(const char* variable, const char* otherwise) {
  std::istringstream text(getenv(variable) ? getenv(variable) : otherwise);
  std::vector<int> numbers;
  for (int number; text >> number; text.ignore()) numbers.push_back(number);
  return numbers;
}

const std::vector<int>& visible_devices() {
  static const auto& visible = *new std::vector<int>([] {
    auto listed = numbers_in("CUDA_VISIBLE_DEVICES", "0,1");
    const auto is_invalid = [](int device) { return device < 0 || device >= kDevices; };
    listed.erase(std::ranges::find_if(listed, is_invalid), listed.end());
    listed.resize(std::min<size_t>(listed.size(), kDevices));
    return listed;
  }());
  return visible;
}

bool is_autograd_running() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string number, name, state;
    std::ifstream(thread.path() / "stat") >> number >> name >> state;
    if (name.starts_with("(pt_autograd") && state != "S") return true;
  }
  return false;
}

}  // namespace

int device_count() { return int(visible_devices().size()); }

int multiprocessors(int device) {
  static const auto& counts =
      *new std::vector<int>(numbers_in("SIMULATED_GPU_MULTIPROCESSORS", "2,1"));
  return counts.at(visible_devices().at(device));
}

Context contexts[kDevices] = {{0}, {1}};
std::atomic<long> launches, waits;

int device_of(const void* address) {
  const uintptr_t device = (uintptr_t(address) - kFirstAddress) / kRange;
  return device < kDevices ? int(device) : -1;
}

char* bytes_at(const void* address) {
  return reinterpret_cast<char*>(uintptr_t(address) + (device_of(address) < 0 ? 0 : kToHost));
}

// No address is used twice, and a gap follows each allocation, so that a stray access hits nothing.
void* allocate(int device, size_t bytes) {
  constexpr size_t kGap = 1 << 16;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  const std::lock_guard lock(mutex);
  if (bytes > kMemoryBytes - used[device] || next_offset[device] + bytes > kRange) return nullptr;
  void* address = reinterpret_cast<void*>(kFirstAddress + device * kRange + next_offset[device]);
  if (bytes && mmap(bytes_at(address), bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0) == MAP_FAILED) {
    return nullptr;
  }
  next_offset[device] += (bytes / kGap + 2) * kGap;
  used[device] += allocations[uintptr_t(address)] = bytes;
  return address;
}

void release(void* address) {
  const std::lock_guard lock(mutex);
  if (const auto found = allocations.extract(uintptr_t(address))) {
    munmap(bytes_at(address), found.mapped());
    used[device_of(address)] -= found.mapped();
  }
}

size_t bytes_in_use(int device) { return used[device]; }

void pin(const void* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  pinned[uintptr_t(address)] = bytes;
}

void unpin(const void* address) {
  const std::lock_guard lock(mutex);
  pinned.erase(uintptr_t(address));
}

bool is_pinned(const void* address) {
  const std::lock_guard lock(mutex);
  const auto after = pinned.upper_bound(uintptr_t(address));
  if (after == pinned.begin()) return false;
  const auto& [start, bytes] = *std::prev(after);
  return uintptr_t(address) < start + bytes;
}

int Stream::submit(Work work) {
  if (!defers()) return work();
  const std::lock_guard lock(mutex);
  if (capture()) capture()->graph->push_back(std::move(work));
  else queue.push_back(std::move(work));
  return 0;
}

int Stream::run_queue(const bool* until) {
  while (held && !(until && *until)) {
    Work work;
    {
      const std::lock_guard lock(mutex);
      if (!(held = !queue.empty())) break;
      work = std::move(queue.front());
      queue.pop_front();
    }
    if (const int error = work()) return error;
  }
  return 0;
}

Stream& new_stream() {
  const std::lock_guard lock(mutex);
  return *streams.emplace_back(new Stream{start_context()});
}

Stream& stream_of(void* handle) {
  const bool is_default = uintptr_t(handle) <= uintptr_t(CU_STREAM_PER_THREAD);
  return is_default ? *default_streams[current_device()] : *static_cast<Stream*>(handle);
}

std::vector<Stream*> all_streams() {
  const std::lock_guard lock(mutex);
  return streams;
}

PerThread& this_thread() {
  static thread_local PerThread state;
  return state;
}

int current_device() {
  const Context* context = this_thread().context();
  return context ? context->device : 0;
}

int start_context() {
  Context*& context = this_thread().context();
  if (!context) context = contexts;
  context->active = true;
  return context->device;
}

int device_attribute(int attribute, int device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kArch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return kArch % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return multiprocessors(device);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kMostSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kMostSharedBytes + 1024;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1000000;
    default: return 0;
  }
}

}  // namespace simulated

// What native.py calls.
using namespace simulated;
extern "C" {

int simulated_devices() { return kDevices; }
int simulated_arch() { return kArch; }
long simulated_launches() { return launches; }
long simulated_waits() { return waits; }
void simulated_count_launch() { ++launches; }
uintptr_t simulated_to_host() { return kToHost; }
int simulated_device_of(void* address) { return device_of(address); }
void simulated_hold(void* stream) { stream_of(stream).held = true; }
bool simulated_defers(void* stream) { return stream_of(stream).defers(); }

// -1 for a default stream, if this thread has no context.
int simulated_device_of_stream(void* stream) {
  const bool is_default = uintptr_t(stream) <= uintptr_t(CU_STREAM_PER_THREAD);
  return is_default && !this_thread().context() ? -1 : stream_of(stream).device;
}

void simulated_submit(void* stream, int (*run)(long), long argument) {
  stream_of(stream).submit([=] { return run(argument); });
}

// After a backward pass, autograd's thread for a GPU still has Python objects to free. If Python is
// exiting by then, it kills that thread, which aborts the process. Call this first, without the GIL.
void simulated_wait_for_autograd() {
  do std::this_thread::sleep_for(std::chrono::milliseconds(1));
  while (is_autograd_running());
}

void simulated_each_allocation(int device, void (*visit)(uintptr_t, size_t)) {
  const auto copy = (std::lock_guard(mutex), std::map(allocations));
  for (const auto& [address, bytes] : copy) {
    if (device_of(reinterpret_cast<void*>(address)) == device) visit(address, bytes);
  }
}

}  // extern "C"

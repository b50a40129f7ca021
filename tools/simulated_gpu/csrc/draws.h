// The values of torch's own draws on the simulated GPUs. They follow the seed and the offset of the
// GPU's generator. Those of `random_` into int64s are a real card's, and the others are not.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <numeric>

#include "device.h"

namespace simulated {

using Stack = std::vector<c10::IValue>;

// Where one call starts to read its generator.
class Draw {
 public:
  // Make it before torch's host code moves the generator.
  Draw(const Stack& arguments, c10::Device device) : device_(device.index()) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    for (const c10::IValue& value : arguments) {
      if (value.isGenerator() && value.toGenerator().device().is_cuda()) {
        generator = value.toGenerator();
      }
    }
    const std::lock_guard lock(generator.mutex());
    state_ = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  // Gives the arguments, which are on the CPU, a generator that stands for the GPU's.
  void seed(const c10::FunctionSchema& schema, Stack& arguments) const {
    if (const auto place = schema.argumentIndexWithName("generator")) {
      arguments[*place] = cpu_generator();
    }
  }

  // The results, for the operators whose CPU kernel will not do.
  std::optional<Stack> results(const c10::FunctionSchema& schema, const Stack& arguments) const {
    if (schema.name() == "aten::native_dropout" && arguments[2].toOptional<bool>().value_or(true)) {
      return dropout(arguments[0].toTensor(), arguments[1].toDouble());
    }
    if (schema.name() != "aten::random_" || arguments[0].toTensor().scalar_type() != at::kLong) {
      return std::nullopt;
    }
    const bool has_low = schema.overload_name() == "from", has_high = arguments.size() > 2;
    const uint64_t low = has_low ? arguments[1].toInt() : 0;
    const auto high = has_high ? arguments[1 + has_low].toOptional<int64_t>() : std::nullopt;
    fill(arguments[0].toTensor(), low, (high ? uint64_t(*high) : 1ull << 63) - low);
    return Stack{arguments[0]};
  }

 private:
  // A captured kernel reads these from the device's memory, which torch fills before each replay.
  static uint64_t on_device(const int64_t* word) { return *(const uint64_t*)bytes_at(word); }
  uint64_t seed() const { return state_.captured_ ? on_device(state_.seed_.ptr) : state_.seed_.val; }
  uint64_t offset() const {
    if (!state_.captured_) return state_.offset_.val;
    return on_device(state_.offset_.ptr) + state_.offset_intragraph_;
  }

  at::Generator cpu_generator() const {
    return at::detail::createCPUGenerator(at::Philox4_32(seed(), 0, offset() / 4)());
  }

  // The CPU's kernel takes no generator.
  Stack dropout(const at::Tensor& input, double p) const {
    const auto mask = at::empty_like(input, at::kBool).bernoulli_(1 - p, cpu_generator());
    return {input * mask * (p < 1 ? 1 / (1 - p) : 0), mask};
  }

  // As torch's kernel: each thread has a Philox sequence, and takes turns over the elements in the
  // order of their memory. A range of 0 is 2^64.
  void fill(const at::Tensor& tensor, uint64_t low, uint64_t range) const {
    std::vector<int64_t> order(tensor.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return tensor.stride(d); });
    const auto values = at::empty(tensor.permute(order).sizes(), tensor.options());
    const int64_t count = values.numel();
    const int64_t threads = 256 * std::min<int64_t>((count + 255) / 256, multiprocessors(device_) * 8);
    for (int64_t thread = 0; thread < threads; ++thread) {
      at::Philox4_32 next(seed(), thread, offset() / 4);
      for (int64_t i = thread; i < count; i += threads) {
        uint64_t word = next();
        if (!range || range >= 1 << 28) word = word << 32 | next();
        values.data_ptr<int64_t>()[i] = int64_t(range ? word % range + low : word);
      }
    }
    tensor.permute(order).copy_(values);
  }

  int device_;
  at::PhiloxCudaState state_;
};

}  // namespace simulated

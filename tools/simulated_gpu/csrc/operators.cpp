// Stands in for each of torch's CUDA kernels, at the CUDA dispatch key. A call has two steps:
// 1. A dry run of torch's own CUDA host code, whose launches do nothing. It gives the real checks,
//    layouts, allocations, waits, launch counts and generator offsets.
// 2. torch's CPU kernel computes the values, on CPU tensors that alias the device's memory. If the
//    stream is captured or held, that step is what is recorded.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cfenv>
#include <set>

#include "device.h"
#include "draws.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

Stack map_tensors(Stack stack, const std::function<Tensor(const Tensor&)>& change) {
  for (IValue& value : stack) value = map_tensors(value, change);
  return stack;
}

std::vector<Tensor> tensors_in(const Stack& stack) {
  std::vector<Tensor> found;
  map_tensors(stack, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// A CPU tensor over the same bytes. Like a kernel's pointer, it does not keep them allocated.
Tensor cpu_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr data(bytes_at(tensor.storage().data()), at::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetAllocator(at::kCPU),
                       /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// What a GPU does is not subject to the host thread's modes, autograd, autocast or flush-to-zero.
class AsOnDevice {
 public:
  AsOnDevice() { std::fegetenv(&floats_), std::fesetenv(FE_DFL_ENV); }
  ~AsOnDevice() { std::fesetenv(&floats_); }

 private:
  std::fenv_t floats_;
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

void store(const Tensor& to, const Tensor& from) {
  const AsOnDevice guard;
  if (to.const_data_ptr() != from.const_data_ptr()) to.copy_(from);
}

Stack call_cpu_kernel(const OperatorHandle& op, Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  return stack;
}

// Some CPU kernels refuse the 16-bit types that a GPU's take. Those are given float32 copies.
Stack compute(const OperatorHandle& op, Stack arguments, const std::optional<Draw>& draw) {
  const AsOnDevice guard;
  if (draw) {
    if (const auto results = draw->results(op.schema(), arguments)) return *results;
    draw->seed(op.schema(), arguments);
  }
  const auto is_16_bit = [](const Tensor& t) { return t.is_floating_point() && t.itemsize() == 2; };
  const auto given = tensors_in(arguments);
  try {
    return call_cpu_kernel(op, arguments);
  } catch (const c10::Error&) {
    if (op.schema().is_mutable() || std::none_of(given.begin(), given.end(), is_16_bit)) throw;
  }
  const auto widen = [&](const Tensor& t) { return is_16_bit(t) ? t.to(at::kFloat) : t; };
  return call_cpu_kernel(op, map_tensors(arguments, widen));
}

// Whether a dry run failed only because it is one: it read back zeros, or needed a library.
bool is_fault_of_dry_run(const std::string& message, bool capturing) {
  const auto says = [&](const char* word) { return message.find(word) != message.npos; };
  if (says("CUBLAS") || says("cusolver") || says("CUSPARSE") || says("cuFFT")) return true;
  return this_thread().dry_run_read_back && !capturing && !says("synchroniz");
}

class StandIn final : public c10::OperatorKernel {
 public:
  StandIn(const OperatorHandle& op, const OperatorHandle& on_cpu, bool has_dry_run)
      : cuda_kernel_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        on_cpu_(on_cpu),
        has_dry_run_(has_dry_run) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto first = stack->end() - op.schema().arguments().size();
    const Stack arguments(first, stack->end());
    const auto inputs = tensors_in(arguments);
    const auto device = device_of_call(arguments, inputs);
    const bool transfers = op.schema().name() == "aten::copy_" &&
                           inputs[0].device() != inputs[1].device();  // cudaMemcpyAsync does that.
    if (this_thread().dry_run || transfers || !device) {
      return cuda_kernel_.callBoxed(op, keys, stack);
    }
    const Stack results = run(op, keys, arguments, inputs, *device);
    stack->erase(first, stack->end());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  static std::optional<c10::Device> device_of_call(const Stack& arguments,
                                                   const std::vector<Tensor>& inputs) {
    for (const Tensor& tensor : inputs) {
      if (tensor.is_cuda()) return tensor.device();
    }
    for (const IValue& value : arguments) {
      if (!value.isDevice()) continue;
      const c10::Device device = value.toDevice();
      return device.has_index() ? device : c10::Device(at::kCUDA, current_device());
    }
    return std::nullopt;
  }

  // The results, which hold no values yet. Nothing, if torch's host code cannot run to its end.
  std::optional<Stack> dry_run(const OperatorHandle& op, c10::DispatchKeySet keys, Stack stack,
                               bool capturing) {
    struct Scope {
      Scope() { this_thread().dry_run = true, this_thread().dry_run_read_back = false; }
      ~Scope() { this_thread().dry_run = false; }
    } scope;
    if (!has_dry_run_) return std::nullopt;
    try {
      cuda_kernel_.callBoxed(op, keys, &stack);
      return stack;
    } catch (const std::exception& error) {
      if (!is_fault_of_dry_run(error.what(), capturing)) throw;
      return std::nullopt;
    }
  }

  Stack run(const OperatorHandle& op, c10::DispatchKeySet keys, const Stack& arguments,
            const std::vector<Tensor>& inputs, c10::Device device) {
    const c10::DeviceGuard current(device);
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    Stream& stream = stream_of(cuda.getStream(device).native_handle());
    std::optional<Draw> draw;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draw.emplace(arguments, device);
    std::optional<Stack> results = dry_run(op, keys, arguments, stream.capture());
    if (!results && !this_thread().dry_run_read_back) {
      for (const Tensor& tensor : inputs) {
        TORCH_CHECK(tensor.device() == device || !tensor.dim(),
                    "Expected all tensors to be on the same device");
      }
    }

    const auto copy = [](const Tensor& tensor) { return AsOnDevice(), tensor.clone(); };
    Stack on_cpu = map_tensors(arguments, [&](const Tensor& tensor) {
      // A real launch takes a scalar on the host by value.
      return tensor.is_cpu() && stream.defers() ? copy(tensor) : cpu_alias(tensor);
    });
    for (IValue& value : on_cpu) {
      if (value.isDevice()) value = c10::Device(at::kCPU);
    }
    if (!stream.defers()) return adopt(results, inputs, on_cpu, draw, device, /*write=*/true);

    if (!results) results = adopt(results, inputs, map_tensors(on_cpu, copy), draw, device, false);
    stream.submit([op = on_cpu_, on_cpu, draw, outputs = map_tensors(*results, cpu_alias)] {
      const c10::InferenceMode may_write_any_tensor;
      const Stack values = compute(op, on_cpu, draw);
      for (size_t r = 0; r < values.size(); ++r) {  // The CPU leaves some results to the host code.
        const auto to = tensors_in({outputs[r]}), from = tensors_in({values[r]});
        for (size_t i = 0; i < std::min(to.size(), from.size()); ++i) store(to[i], from[i]);
      }
      return 0;
    });
    return *results;
  }

  // Runs the CPU kernel, and returns its results as tensors on the device: those of the dry run if
  // there was one, resized where a size depends on values. Without `write` they stay unwritten.
  Stack adopt(const std::optional<Stack>& dry, const std::vector<Tensor>& inputs,
              const Stack& on_cpu, const std::optional<Draw>& draw, c10::Device device,
              bool write) {
    const auto assign = [&](const Tensor& to, const Tensor& from) {
      if (!to.is_cuda()) return;
      if (const AsOnDevice guard; to.sizes() != from.sizes()) to.resize_(from.sizes());
      if (write) store(cpu_alias(to), from);
    };
    const auto given = tensors_in(on_cpu);
    Stack results = compute(on_cpu_, on_cpu, draw);
    for (size_t i = 0; i < inputs.size(); ++i) assign(inputs[i], given[i]);  // An out= may grow.
    for (size_t r = 0; r < results.size(); ++r) {
      const auto allocated = dry ? tensors_in({(*dry)[r]}) : std::vector<Tensor>();
      size_t count = 0;
      results[r] = map_tensors(results[r], [&](const Tensor& value) {
        const size_t place = count++;
        for (size_t i = 0; i < inputs.size(); ++i) {
          if (value.is_same(given[i])) return inputs[i];
        }
        const Tensor result = place < allocated.size()
                                  ? allocated[place]
                                  : value.new_empty_strided(value.sizes(), value.strides(),
                                                            value.options().device(device));
        assign(result, value);
        return result;
      });
      if (dry && !count && !results[r].isScalar()) results[r] = (*dry)[r];  // Left to the host code.
    }
    return results;
  }

  const c10::SafeKernelFunction cuda_kernel_;
  const OperatorHandle on_cpu_;
  const bool has_dry_run_;
};

// These launch nothing, or only copy, so torch's own kernels serve.
const std::set<std::string> kHostOnly = {
    "empty", "empty_strided", "resize_", "set_", "record_stream", "is_pinned", "is_set_to",
    "_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"};
// These have one kernel for every device, which launches a GPU's without the dispatcher.
const std::set<std::string> kComposite = {"copy_", "convolution", "convolution_backward"};

auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;

bool returns_a_view(const OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
}

}  // namespace
}  // namespace simulated

// An operator in the namespace simulated_gpu computes the values for aten's of the same name.
extern "C" void simulated_register_operators() {
  using namespace simulated;
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // Each registration replaces a kernel.
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full_name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(full_name);
    if (!op || full_name.getNamespace() != "aten" || returns_a_view(*op)) continue;
    const std::string name = full_name.name.substr(strlen("aten::"));
    const auto on_cpu = dispatcher.findSchema({"simulated_gpu::" + name, full_name.overload_name})
                            .value_or(*op);
    const bool composite = kComposite.count(name) && full_name.overload_name.empty();
    const bool launches = op->hasKernelForDispatchKey(DispatchKey::CUDA) && !kHostOnly.count(name);
    if (!(composite || launches) || !on_cpu.hasComputedKernelForDispatchKey(DispatchKey::CPU)) {
      continue;
    }
    auto kernel = std::make_unique<StandIn>(*op, on_cpu, !composite || name == "copy_");
    registrations.push_back(dispatcher.registerImpl(
        full_name, DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
        std::nullopt, nullptr, "the simulated GPU"));
  }
}

extern "C" void simulated_go_idle() {
  simulated::registrations.clear();
  simulated::this_thread().dry_run = true;
}

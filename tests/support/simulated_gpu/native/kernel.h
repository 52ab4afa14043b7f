// The one kernel behind nearly every operator. It labels the arguments as the CPU's, and calls the CPU's kernel.
#pragma once
#include "memory.h"
#include "rules.h"

// Until it is destroyed, the device's tensors and storages among the arguments are the CPU's.
class OnHost {
 public:
  OnHost(Arguments arguments, Device device) : device_(device) {
    for (const at::Tensor& tensor : tensors_in(arguments)) {
      if (tensor.is_cuda()) tensors_.push_back(tensor);
    }
    for (const c10::IValue& value : arguments) {
      if (value.isStorage()) storages_.push_back(value.toStorage());
    }
    label_all(c10::kCPU);
  }

  ~OnHost() { label_all(device_); }

 private:
  void label_all(Device device) {
    for (const at::Tensor& tensor : tensors_) relabel(tensor, device);
    for (const c10::Storage& storage : storages_) relabel(storage.unsafeGetStorageImpl(), device);
  }

  Device device_;
  std::vector<at::Tensor> tensors_;
  std::vector<c10::Storage> storages_;
};

static bool is_among(const at::Tensor& tensor, const std::vector<at::Tensor>& others) {
  return std::ranges::any_of(others, [&](const at::Tensor& other) { return other.is_same(tensor); });
}

static void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::string& name = op.schema().name();
  const size_t start = stack->size() - op.schema().arguments().size();
  const Arguments arguments = Arguments(*stack).slice(start);
  const Device device = device_of(arguments);
  refuse_mixed_devices(op.schema(), arguments, device);
  refuse_forbidden_wait(name, arguments);

  const std::vector<at::Tensor> inputs = tensors_in(arguments);
  const int64_t used_before = state.used;
  for (size_t place = start; place < stack->size(); place++) {
    if ((*stack)[place].isDevice()) (*stack)[place] = Device(c10::kCPU);
  }
  {
    OnHost on_host(arguments, device);
    // The operators that the CPU's kernel calls in turn are no part of the program.
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset | c10::python_ks);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

  const bool is_unwritten = name == "aten::empty" || name == "aten::empty_strided";
  for (const at::Tensor& result : tensors_in(Arguments(*stack).slice(start))) {
    if (is_among(result, inputs)) continue;
    if (is_unwritten) poison(result.storage().mutable_data(), result.storage().nbytes());
    relabel(result, device);
  }

  const int64_t asked = state.used - used_before;
  TORCH_CHECK_WITH(OutOfMemoryError, asked <= 0 || state.used <= state.capacity,
                   "CUDA out of memory. Tried to allocate ", asked, " bytes, with ", used_before, " of ",
                   state.capacity, " in use.");
}

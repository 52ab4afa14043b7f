// The calls that CUDA refuses, and those that make the host wait for the device.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "device.h"

using Arguments = c10::ArrayRef<c10::IValue>;

static void collect_tensors(const c10::IValue& value, std::vector<at::Tensor>& found) {
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect_tensors(item, found);
  }
}

static std::vector<at::Tensor> tensors_in(Arguments values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values) collect_tensors(value, found);
  return found;
}

static bool takes_indices(const std::string& name) { return name == "aten::index" || name == "aten::_index_put_impl_"; }

// The GPU that the call is for.
static Device device_of(Arguments arguments) {
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cuda()) return tensor.device();
  }
  for (const c10::IValue& value : arguments) {
    if (value.isDevice()) return numbered(value.toDevice());
  }
  return current_device();
}

// The host may give only a number to read, indices, or one side of a copy.
static void refuse_mixed_devices(const c10::FunctionSchema& schema, Arguments arguments, Device device) {
  const std::string& name = schema.name();
  for (size_t place = 0; place < arguments.size(); place++) {
    const c10::AliasInfo* alias = schema.arguments()[place].alias_info();
    bool is_written = alias != nullptr && alias->isWrite();
    bool takes_host = name == "aten::copy_" || (takes_indices(name) && place == 1);
    for (const at::Tensor& tensor : tensors_in(arguments[place])) {
      bool is_number = tensor.dim() == 0 && !is_written;
      bool is_allowed = tensor.is_cuda() ? tensor.device() == device : takes_host || is_number;
      TORCH_CHECK(is_allowed, "Expected all tensors to be on the same device, but ", name, " got ", device, " and ",
                  tensor.device());
    }
  }
}

static bool makes_host_wait(const std::string& name, Arguments arguments) {
  // The host gets their result, or needs it to know the result's size.
  static const std::set<std::string> always = {
      "aten::_local_scalar_dense", "aten::_unique",    "aten::_unique2",
      "aten::bincount",            "aten::equal",      "aten::masked_select",
      "aten::nonzero",             "aten::unique_dim", "aten::unique_consecutive"};
  if (always.contains(name)) return true;

  if (name == "aten::copy_") {
    const at::Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
    bool crosses = target.is_cuda() != source.is_cuda() && source.numel() > 0;
    bool is_non_blocking = arguments[2].toBool();
    // A graph would go on reading or writing the host's memory long after it was given back.
    return crosses && (!is_non_blocking || state.is_capturing);
  }
  if (takes_indices(name)) {
    for (const at::Tensor& indices : tensors_in(arguments[1])) {
      if (!indices.is_cuda() || indices.scalar_type() == c10::kBool) return true;
    }
    return false;
  }
  if (name == "aten::repeat_interleave") {
    bool knows_output_size = !arguments[1].isNone();
    return !knows_output_size;
  }
  if (name == "aten::_grouped_mm") {
    bool is_bf16 = arguments[0].toTensor().scalar_type() == c10::kBFloat16;
    return !(state.has_grouped_products && is_bf16);
  }
  return false;
}

static void refuse_forbidden_wait(const std::string& name, Arguments arguments) {
  if (!makes_host_wait(name, arguments)) return;
  TORCH_CHECK(!state.is_capturing, "CUDA error: operation not permitted when stream is capturing: ", name);
  TORCH_CHECK(!state.waiting_is_an_error, "called a synchronizing CUDA operation: ", name);
}

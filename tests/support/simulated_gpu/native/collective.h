// A collective goes on in gloo's thread after its call has returned, so its tensors cannot be relabelled for the while.
// It gets CPU tensors over the same memory instead.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include "device.h"

static c10::IValue with_host_views(const c10::IValue& value) {
  if (value.isList()) {
    c10::impl::GenericList items = value.toList().copy();
    for (size_t place = 0; place < items.size(); place++) items.set(place, with_host_views(items.get(place)));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return value;

  const at::Tensor& tensor = value.toTensor();
  TORCH_CHECK(tensor.device() == current_device(), "NCCL got a tensor on ", tensor.device(), " in the process of ",
              current_device());
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive,
                       tensor.options().device(c10::kCPU));
}

static void run_over_gloo(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t start = stack->size() - op.schema().arguments().size();
  for (size_t place = start; place < stack->size(); place++) (*stack)[place] = with_host_views((*stack)[place]);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// The device's memory is host memory with another label. It is counted, and holds NaN wherever nobody has written.
#pragma once
#include <ATen/core/Tensor.h>

#include <cstring>
#include <mutex>

#include "device.h"

constexpr int64_t ALLOCATION_STEP = 512;  // That of torch's CUDA allocator.

static std::mutex counting;

// All ones are NaN in every floating type, and -1 as an integer.
static void poison(void* address, size_t bytes) {
  if (bytes > 0) std::memset(address, 0xFF, bytes);
}

// Owns the host memory behind one storage, and is counted for as long as it lives.
class Allocation {
 public:
  Allocation(c10::DataPtr memory, size_t bytes) : memory_(std::move(memory)), bytes_(bytes) { count(rounded()); }

  ~Allocation() {
    poison(memory_.get(), bytes_);
    count(-rounded());
  }

  static void release(void* allocation) { delete static_cast<Allocation*>(allocation); }

 private:
  int64_t rounded() const { return (bytes_ + ALLOCATION_STEP - 1) / ALLOCATION_STEP * ALLOCATION_STEP; }

  static void count(int64_t change) {
    std::lock_guard<std::mutex> lock(counting);
    state.used += change;
    if (state.used <= state.capacity) state.peak = std::max(state.peak, state.used);
  }

  c10::DataPtr memory_;
  size_t bytes_;
};

static void relabel(c10::StorageImpl* storage, Device device) {
  c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
  bool owns_memory = storage->resizable() && pointer.get() != nullptr;
  bool is_counted = pointer.get_deleter() == Allocation::release;
  if (device.is_cuda() && owns_memory && !is_counted) {
    void* address = pointer.get();
    auto* allocation = new Allocation(std::move(pointer), storage->nbytes());
    pointer = c10::DataPtr(address, allocation, Allocation::release, device);
  }
  pointer.unsafe_set_device(device);
}

// A tensor's device is a protected field.
struct TensorFields : c10::TensorImpl {
  static void set_device(c10::TensorImpl* tensor, Device device) { tensor->*(&TensorFields::device_opt_) = device; }
};

static void relabel(const at::Tensor& tensor, Device device) {
  c10::TensorImpl* fields = tensor.unsafeGetTensorImpl();
  fields->_change_backend_component_keys(device);
  TensorFields::set_device(fields, device);
  if (fields->has_storage()) relabel(fields->unsafe_storage().unsafeGetStorageImpl(), device);
}

// The content is not kept. FSDP2, which is what does this, goes only to and from no bytes at all.
static void reallocate(c10::StorageImpl* storage, size_t bytes) {
  Device device = storage->device();
  storage->set_data_ptr_noswap(c10::GetDefaultCPUAllocator()->allocate(bytes));
  storage->set_nbytes(bytes);
  poison(storage->mutable_data(), bytes);
  relabel(storage, device);
}

// Tells torch that there is a CUDA device. All work is done by the time that a call returns, so nothing ever waits.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "state.h"

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

static Device current_device() { return Device(c10::kCUDA, current_index); }

static Device numbered(Device device) { return device.has_index() ? device : current_device(); }

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return state.devices; }
  Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = numbered(device).index(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device before = current_device();
    setDevice(device);
    return before;
  }

  // Every stream is the default one.
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, numbered(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }

  // Every event has already happened.
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct CudaHooks : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return state.devices; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  DeviceIndex current_device() const override { return current_index; }

  // All of the host's memory counts as pinned.
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }

  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

static void register_device() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)] = new DeviceGuard();
  // torch made its hooks when it was imported, and has no way to set others. Ours hold no data, so they fit there.
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  new (hooks) CudaHooks();
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

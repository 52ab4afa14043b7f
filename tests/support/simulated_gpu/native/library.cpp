// What Python calls. The rest is in headers, because torch's own take ten seconds to compile for each source file.
#include <torch/library.h>

#include "collective.h"
#include "kernel.h"

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <void (*kernel)(const c10::OperatorHandle&, c10::Stack*)>
static void register_kernel(const char* space, const char* name) {
  Silence silence;  // torch warns when a kernel is replaced.
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  // Never freed, since that would take the kernel away again.
  auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

extern "C" {
void install_device() { register_device(); }
void serve_operator(const char* name) { register_kernel<run_on_cpu>("aten", name); }
void serve_collective(const char* name) { register_kernel<run_over_gloo>("c10d", name); }
int get_device() { return current_index; }
void set_device(int index) { current_index = index; }
void resize_storage(c10::StorageImpl* storage, size_t bytes) { reallocate(storage, bytes); }
}

// What the C++ and the Python side both read and write.
#pragma once
#include <cstdint>

struct State {
  int64_t devices = 1;
  int64_t has_grouped_products = 0;  // Whether _grouped_mm reads its offsets on the device.
  int64_t is_capturing = 0;          // A CUDA graph is being recorded.
  int64_t waiting_is_an_error = 0;   // torch.cuda.set_sync_debug_mode("error").
  int64_t capacity = 0;              // This and the next two are bytes.
  int64_t used = 0;
  int64_t peak = 0;
};

extern "C" {
State state;
}

// As in CUDA, each thread has its own.
static thread_local int current_index = 0;

// The few calls of CUDA's driver that we need. It is loaded at run time, so the extension builds and runs without it.
#pragma once

#include <cstdint>
#include <string>

namespace kt {

enum class Stream : uintptr_t {};        // CUstream
enum class DeviceAddress : uint64_t {};  // CUdeviceptr

// Each call needs the stream's context to be the thread's. Failures, a missing symbol too, throw std::runtime_error.
class CudaDriver {
 public:
  enum class Feature { kStreamMemory, kHostFunctions };

  CudaDriver(const std::string& library, Feature feature);

  // Throws if the GPU has faulted.
  bool is_idle(Stream stream) const;

  // With kStreamMemory.
  DeviceAddress address_of(void* pinned) const;
  void enqueue_write(Stream stream, DeviceAddress word, uint32_t value) const;
  void enqueue_wait(Stream stream, DeviceAddress word, uint32_t value) const;

  // With kHostFunctions. The function runs on a thread of the driver's, and may not call CUDA.
  void enqueue_call(Stream stream, void (*function)(void*), void* argument) const;

 private:
  using Result = int;  // CUresult

  void check(Result result, const char* what) const;

  Result (*get_error_name_)(Result, const char**) = nullptr;
  Result (*query_)(Stream) = nullptr;
  Result (*get_device_pointer_)(DeviceAddress*, void*, unsigned flags) = nullptr;
  Result (*write_value_)(Stream, DeviceAddress, uint32_t, unsigned flags) = nullptr;
  Result (*wait_value_)(Stream, DeviceAddress, uint32_t, unsigned flags) = nullptr;
  Result (*launch_host_function_)(Stream, void (*)(void*), void*) = nullptr;
};

}  // namespace kt

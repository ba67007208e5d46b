#include "runtime/cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace kt {
namespace {

constexpr int kSuccess = 0, kNotReady = 600;
constexpr unsigned kWriteAfterFence = 0;  // CU_STREAM_WRITE_VALUE_DEFAULT: earlier kernels' writes are visible first
constexpr unsigned kWaitUntilEqual = 1;   // CU_STREAM_WAIT_VALUE_EQ

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
}

}  // namespace

CudaDriver::CudaDriver(const std::string& library, Feature feature) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);  // never closed: streams may still hold its work
  if (!handle) throw std::runtime_error(std::string("the CUDA driver cannot be loaded: ") + dlerror());
  find(handle, "cuGetErrorName", get_error_name_);
  find(handle, "cuStreamQuery", query_);
  if (feature == Feature::kHostFunctions) {
    find(handle, "cuLaunchHostFunc", launch_host_function_);
  } else {
    find(handle, "cuMemHostGetDevicePointer_v2", get_device_pointer_);
    find(handle, "cuStreamWriteValue32_v2", write_value_);
    find(handle, "cuStreamWaitValue32_v2", wait_value_);
  }
}

bool CudaDriver::is_idle(Stream stream) const {
  const Result result = query_(stream);
  if (result == kNotReady) return false;
  check(result, "the GPU");
  return true;
}

DeviceAddress CudaDriver::address_of(void* pinned) const {
  DeviceAddress address{};
  check(get_device_pointer_(&address, pinned, 0), "cuMemHostGetDevicePointer");
  return address;
}

void CudaDriver::enqueue_write(Stream stream, DeviceAddress word, uint32_t value) const {
  check(write_value_(stream, word, value, kWriteAfterFence), "cuStreamWriteValue32");
}

void CudaDriver::enqueue_wait(Stream stream, DeviceAddress word, uint32_t value) const {
  check(wait_value_(stream, word, value, kWaitUntilEqual), "cuStreamWaitValue32");
}

void CudaDriver::enqueue_call(Stream stream, void (*function)(void*), void* argument) const {
  check(launch_host_function_(stream, function, argument), "cuLaunchHostFunc");
}

void CudaDriver::check(Result result, const char* what) const {
  if (result == kSuccess) return;
  const char* name = nullptr;
  get_error_name_(result, &name);
  throw std::runtime_error(std::string(what) + " failed with " + (name ? name : std::to_string(result)));
}

}  // namespace kt

// The calls of CUDA's driver that we make. They reach the simulated cards through mock_driver.py.
#include <stdint.h>
#include <unistd.h>

#include "cuda.h"  // so the compiler checks the signatures, and the macros choose the symbols' versions

enum { kWrite, kWait, kCall };

int (*mock_enqueue)(CUstream stream, int kind, uint64_t target, uint64_t argument);
int (*mock_query)(CUstream stream);
int (*mock_register)(void* address, size_t size);
int (*mock_unregister)(void* address);

void mock_run(int kind, uint64_t target, uint64_t argument) {
  if (kind == kCall) ((CUhostFn)target)((void*)argument);
  if (kind == kWrite) __atomic_store_n((uint32_t*)target, argument, __ATOMIC_SEQ_CST);
  while (kind == kWait && __atomic_load_n((uint32_t*)target, __ATOMIC_SEQ_CST) != argument) usleep(20);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = 100 + index;  // a handle need not be the index
  return CUDA_SUCCESS;
}

// The first card has an RTX 4090's memory, and the second an RTX 3090's.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE || device < 100) return CUDA_ERROR_INVALID_VALUE;
  *value = device == 100 ? 10501000 : 9751000;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) { return mock_query(stream); }

CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  const unsigned expected = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  return flags == expected && size ? mock_register(address, size) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostUnregister(void* address) { return mock_unregister(address); }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return mock_enqueue(stream, kCall, (uint64_t)function, (uint64_t)argument);
}

#ifndef WITHOUT_STREAM_MEMORY
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pinned, unsigned flags) {
  *address = (CUdeviceptr)pinned;
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  return flags == CU_STREAM_WRITE_VALUE_DEFAULT ? mock_enqueue(stream, kWrite, word, value) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  return flags == CU_STREAM_WAIT_VALUE_EQ ? mock_enqueue(stream, kWait, word, value) : CUDA_ERROR_INVALID_VALUE;
}
#endif

// A libcuda.so.1 with what Triton calls in order to load and launch a kernel. Launches go to launcher.py.
#include "cuda.h"

void (*on_launch)(const unsigned* dimensions, void** parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  const unsigned dimensions[] = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                                 config->sharedMemBytes};
  on_launch(dimensions, parameters);
  return CUDA_SUCCESS;
}

#define GIVES(name, type, value, ...)          \
  CUresult name(type* result, ##__VA_ARGS__) { \
    *result = (type)(value);                   \
    return CUDA_SUCCESS;                       \
  }

GIVES(cuCtxGetCurrent, CUcontext, 1)
GIVES(cuDeviceGet, CUdevice, 0, int index)
GIVES(cuModuleLoadData, CUmodule, 1, const void* image)
GIVES(cuModuleGetFunction, CUfunction, 1, CUmodule module, const char* name)
GIVES(cuDeviceGetAttribute, int, what == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 101376 : 1,
      CUdevice_attribute what, CUdevice device)
GIVES(cuFuncGetAttribute, int, what == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUfunction_attribute what,
      CUfunction function)

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute what, CUdeviceptr pointer) {
  *(CUdeviceptr*)result = pointer;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

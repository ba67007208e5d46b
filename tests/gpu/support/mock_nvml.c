// The calls of NVML that read a card's memory. MOCK_NVML_<its full UUID> in the environment has its free bytes.
#include <stdio.h>
#include <stdlib.h>

enum { kSuccess = 0, kUninitialized = 1, kNotFound = 6 };

typedef struct {
  unsigned long long total, free, used;
} Memory;

static int users;

int nvmlInit_v2(void) {
  users++;
  return kSuccess;
}

int nvmlShutdown(void) { return users-- ? kSuccess : kUninitialized; }

int nvmlDeviceGetHandleByUUID(const char* uuid, char** device) {
  char name[128];
  snprintf(name, sizeof name, "MOCK_NVML_%s", uuid);
  *device = getenv(name);
  return !users ? kUninitialized : *device ? kSuccess : kNotFound;
}

int nvmlDeviceGetMemoryInfo(char* device, Memory* memory) {
  memory->total = 24ull << 30;
  memory->free = strtoull(device, NULL, 10);
  memory->used = memory->total - memory->free;
  return kSuccess;
}

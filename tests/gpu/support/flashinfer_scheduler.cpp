// FlashInfer's own schedulers, compiled for the host. They ask CUDA only about the card, and for one upload.

#include <algorithm>
#include <cstring>

// In place of a header of device code.
#define FLASHINFER_POS_ENC_CUH_
enum class PosEncodingMode;
using std::max, std::min;

#include <flashinfer/attention/scheduler.cuh>

namespace {

struct Call {
  void *floats, *integers, *pinned;
  size_t float_bytes, integer_bytes;
  int32_t *query_starts, *table_starts, *lengths;
  size_t rows, multiprocessors, capability, shared_bytes;
  size_t uploaded_bytes;
  int64_t plan[32];
  char error[512];
};

Call* current;

template <typename Info, typename Schedule>
void plan(Call* call, Schedule schedule) {
  current = call;
  try {
    Info info;
    schedule(info);
    std::ranges::copy(info.ToVector(), call->plan);
  } catch (const std::exception& error) {
    std::strncpy(call->error, error.what(), sizeof call->error - 1);
  }
}

}  // namespace

extern "C" {

cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return ""; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMultiProcessorCount) *value = current->multiprocessors;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = current->capability;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = current->shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void*, const void*, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  current->uploaded_bytes = bytes;
  return cudaSuccess;
}

void plan_latent(Call* c, int heads, int rank, int is_causal) {
  plan<flashinfer::MLAPlanInfo>(c, [&](auto& info) {
    flashinfer::MLAPlan(c->floats, c->float_bytes, c->integers, c->pinned, c->integer_bytes, info, c->uploaded_bytes,
                        c->query_starts, c->table_starts, c->lengths, c->rows, heads, rank, is_causal, nullptr);
  });
}

void plan_grouped(Call* c, int queries, int rows, int heads, int kv_heads, int block_size, int is_graph, int key_width,
                  int value_width, int /* is_causal */, int window, int split_size, int is_unsplit, int other_tiles,
                  int queries_a_row, int is_uniform) {
  plan<flashinfer::PrefillPlanInfo>(c, [&](auto& info) {
    flashinfer::PrefillPlan(c->floats, c->float_bytes, c->integers, c->pinned, c->integer_bytes, info, c->query_starts,
                            c->table_starts, queries, rows, heads, kv_heads, key_width, value_width, block_size,
                            is_graph, 2, window, split_size, is_unsplit, other_tiles, queries_a_row, is_uniform,
                            nullptr);
  });
}
}

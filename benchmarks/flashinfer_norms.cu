// FlashInfer's bf16 norms behind C functions, with programmatic dependent launch on. peers.py builds this.
#include <flashinfer/norm.cuh>

using bf16 = __nv_bfloat16;
namespace norms = flashinfer::norm;

extern "C" int peer_norm(bf16* x, bf16* weight, bf16* out, int rows, int width, float eps, cudaStream_t stream) {
  return norms::RMSNorm(x, weight, out, rows, width, width, width, eps, true, stream);
}

extern "C" int peer_add_norm(bf16* x, bf16* residual, bf16* weight, int rows, int width, float eps, cudaStream_t stream) {
  return norms::FusedAddRMSNorm(x, residual, weight, rows, width, width, width, eps, true, stream);
}

extern "C" int peer_norm_quant(bf16* x, bf16* weight, __nv_fp8_e4m3* out, float* scale, int rows, int width, float eps,
                               cudaStream_t stream) {
  return norms::RMSNormQuant(x, weight, out, rows, width, width, width, scale, eps, true, stream);
}

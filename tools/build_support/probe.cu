// A compiler that fails on this would fail on the kernels. cuda.py tries each one with it.
#if __CUDACC_VER_MAJOR__ != TORCH_CUDA
#error "its major version is not that of torch's CUDA"
#elif __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 5
#error "it is older than 12.5"
#endif

#include <bit>
#include <cuda/ptx>

__global__ void probe(unsigned* value) {
  cuda::ptx::fence_proxy_async();
  *value = std::bit_cast<unsigned>(1.0f);
}

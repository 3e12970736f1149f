// Describes a matrix of 16-bit values to the copy engine of compute capability 9.0.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "core/base/tuning.h"

namespace flashloss::cuda::hopper {

constexpr int kMostDevices = 128;  // torch numbers them with a signed byte

// Its boxes are one line wide, and swizzled. A copy does not look at the type of the values.
inline CUtensorMap map_matrix(const void* data, int rows, int columns, int64_t pitch,
                              int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    if (!function) throw std::runtime_error("flashloss: the driver cannot describe a tiled matrix");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)},
                   strides[] = {cuuint64_t(2 * pitch)};
  const cuuint32_t box[] = {kLineBytes / 2, cuuint32_t(box_rows)}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<void*>(data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("flashloss: the driver refused a matrix of the head, with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace flashloss::cuda::hopper

# How CUDA kernels are compiled.

set(CMAKE_CUDA_COMPILER ${NVCC})
set(CMAKE_CUDA_ARCHITECTURES ${CUDA_ARCHITECTURES})
# We link the runtime that torch has loaded, by its path.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
# pip's nvcc looks for its libraries in lib64, and pip puts them in lib.
cmake_path(GET NVCC PARENT_PATH nvcc_folder)
set(CMAKE_CUDA_FLAGS_INIT "-L\"${nvcc_folder}/../lib\"")
enable_language(CUDA)

list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/forbid_serial_products.sh)

function(add_device_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_options(${name} PRIVATE
      -std=c++20 # CMAKE_CUDA_STANDARD knows 20 only from CMake 3.25.2.
      --fmad=false # One formula gives the same bits wherever it is inlined.
      --expt-relaxed-constexpr
      -UNDEBUG # Device assertions report bad targets, in every build.
      -Xfatbin=-compress-all)
endfunction()

# How C++ that includes ATen is compiled.

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The instruction sets that ATen itself compiles each capability for.
set(AVX2_FLAGS -mavx2 -mfma -mf16c
    -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
set(AVX512_FLAGS -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)

function(add_host_objects name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF)
  if(SKBUILD) # One file parses ATen once, but any edit would recompile all of it.
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  else()
    target_compile_options(${name} PRIVATE -Wall)
  endif()
  target_include_directories(${name} PRIVATE native/kernels native/torch ${PROJECT_BINARY_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_INCLUDE_DIRS})
  target_compile_options(${name} PRIVATE
      -O2 # The kernels ask for more; the rest gains nothing by it but compile time.
      -fopenmp # Without it at::parallel_for is silently serial.
      -ffp-contract=off # One formula gives the same bits wherever it is inlined.
      -fno-math-errno -fno-trapping-math -fno-semantic-interposition
      -fpch-preprocess) # ccache needs it to see a precompiled header.
  if(AVX512 IN_LIST CPU_CAPABILITIES)
    target_compile_definitions(${name} PRIVATE FLASHLOSS_HAVE_AVX=1)
  endif()
  set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  cache_objects(${name} CXX "${TOOLS} ${compiler} ${TORCH_DIGEST}"
      ${PROJECT_SOURCE_DIR}/native ${generated} ${CMAKE_CURRENT_FUNCTION_LIST_FILE})
endfunction()

function(add_cpu_kernel_objects name capability)
  add_host_objects(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE
      CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  # GCC 12 mistakes the undefined vectors in its own AVX-512 header for faults.
  target_compile_options(${name} PRIVATE -O3 ${${capability}_FLAGS}
      -Wno-uninitialized -Wno-maybe-uninitialized)
endfunction()

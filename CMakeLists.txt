cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")
project(flashloss VERSION ${version} LANGUAGES CXX)

# The environment gives the defaults. They are cached, so that an automatic re-run of CMake from
# another shell builds the same thing.
set(FLASHLOSS_CUDA "$ENV{FLASHLOSS_CUDA}" CACHE STRING "0 leaves out the CUDA library")
set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}" CACHE STRING "Such as '8.0 9.0+PTX'")

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/tools/build_support)
include(Toolchain)
include(Cache)
include(HostCode)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB generator_sources CONFIGURE_DEPENDS tools/codegen/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS codegen.yaml ${generator_sources})
run_with_torch(tools.codegen codegen.yaml --output ${generated})

add_link_options(LINKER:--no-undefined)
# Importing torch has loaded every dependency by the time that these libraries are opened.
set(CMAKE_SKIP_RPATH ON)

# The CPU library: operators, autograd, the override and the CPU kernels.
file(GLOB_RECURSE operator_sources CONFIGURE_DEPENDS
     native/torch/ops/*.cpp native/torch/head/*.cpp
     native/torch/autograd/*.cpp native/torch/override/*.cpp)
file(GLOB generated_operator_sources ${generated}/*.cpp)
add_host_objects(operators ${operator_sources} ${generated_operator_sources})
if(NOT SKBUILD)
  # Only this header: a larger set slows every file by more than it saves the few that need it.
  target_precompile_headers(operators PRIVATE <ATen/ATen.h>)
endif()

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS native/torch/cpu/*.cpp ${generated}/cpu/*.cpp)
# The linker keeps the first copy of an inline function, so the most portable objects go first.
add_library(flashloss_cpu SHARED $<TARGET_OBJECTS:operators>)
foreach(capability IN LISTS CPU_CAPABILITIES)
  add_cpu_kernel_objects(cpu_${capability} ${capability} ${cpu_sources})
  target_sources(flashloss_cpu PRIVATE $<TARGET_OBJECTS:cpu_${capability}>)
endforeach()
target_link_libraries(flashloss_cpu PUBLIC ${TORCH_CPU_LIBRARIES})
install(TARGETS flashloss_cpu DESTINATION flashloss/lib)

# The CUDA library: a launcher that knows ATen, over kernels that do not.
if(NVCC)
  include(DeviceCode)
  file(GLOB launcher_sources CONFIGURE_DEPENDS
       native/torch/cuda_runtime/*.cpp ${generated}/cuda/*.cpp)
  add_host_objects(cuda_launchers ${launcher_sources})
  target_include_directories(cuda_launchers SYSTEM PRIVATE
      ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${TORCH_CUDA_INCLUDE_DIRS})

  # The head's GEMM needs instructions that only compute capability 9.0 has.
  file(GLOB gemm_sources CONFIGURE_DEPENDS native/kernels/cuda/gemm/*.cu)
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS native/kernels/*.cu)
  # Apart, since one glob would sort the two by where the folders happen to be.
  file(GLOB generated_kernel_sources ${generated}/cuda/*.cu)
  list(APPEND kernel_sources ${generated_kernel_sources})
  # The narrow head's kernels use those instructions where they exist, and others elsewhere.
  file(GLOB narrow_sources CONFIGURE_DEPENDS native/kernels/cuda/narrow/*.cu)
  list(TRANSFORM ARCHITECTURE_FLAGS REPLACE "arch=.*,code=sm_90$" "arch=compute_90a,code=sm_90a"
       OUTPUT_VARIABLE narrow_flags)
  set_property(SOURCE ${narrow_sources} PROPERTY COMPILE_OPTIONS ${narrow_flags})
  list(REMOVE_ITEM kernel_sources ${gemm_sources} ${narrow_sources})
  unite_for_an_install(kernel_sources)
  set_property(SOURCE ${kernel_sources} ${gemm_sources}
               PROPERTY COMPILE_OPTIONS ${ARCHITECTURE_FLAGS})
  if(ARCHITECTURE_FLAGS MATCHES "code=sm_90")
    list(FILTER gemm_sources EXCLUDE REGEX /without_hopper.cu$)
    set_property(SOURCE ${gemm_sources}
                 PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  else()
    list(FILTER gemm_sources INCLUDE REGEX /without_hopper.cu$)
  endif()
  add_device_library(flashloss_kernels ${kernel_sources} ${gemm_sources} ${narrow_sources})

  add_library(flashloss_cuda SHARED $<TARGET_OBJECTS:cuda_launchers>)
  target_link_libraries(flashloss_cuda PRIVATE
      flashloss_kernels flashloss_cpu ${TORCH_CUDA_LIBRARIES})
  install(TARGETS flashloss_cuda DESTINATION flashloss/lib)
endif()

install(FILES ${PROJECT_BINARY_DIR}/build_info.json DESTINATION flashloss/lib)

# Without pip, nothing else tells torch of the entry point that reads FLASHLOSS_ENABLE.
if(NOT SKBUILD)
  set(metadata ${PROJECT_BINARY_DIR}/flashloss.egg-info)
  file(STRINGS pyproject.toml entry_point REGEX "^flashloss = ")
  string(REPLACE "\"" "" entry_point "${entry_point}")
  file(WRITE ${metadata}/entry_points.txt "[torch.backends]\n${entry_point}\n")
  file(WRITE ${metadata}/PKG-INFO "Metadata-Version: 2.1\nName: flashloss\nVersion: ${version}\n")
  install(DIRECTORY ${metadata} DESTINATION .)
endif()

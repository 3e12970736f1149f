# How CUDA kernels are compiled.

set(CMAKE_CUDA_COMPILER ${NVCC})
find_program(CMAKE_CUDA_HOST_COMPILER ${NVCC_HOST_COMPILER} REQUIRED)
# CMake cannot say that one architecture's PTX feeds another, so the targets have flags for that.
set(CMAKE_CUDA_ARCHITECTURES OFF)
# We link the runtime that torch has loaded, by its path.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
# pip's nvcc looks for its libraries in lib64, and pip puts them in lib.
cmake_path(GET NVCC PARENT_PATH nvcc_folder)
set(CMAKE_CUDA_FLAGS_INIT "-L\"${nvcc_folder}/../lib\" -I\"${CMAKE_CURRENT_LIST_DIR}/include\"")
enable_language(CUDA)

list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/forbid_serial_products.sh)

# Parsing CUDA's headers takes seconds, so an install deals the sources into a few files: enough to
# share the work between cores. CMake's own unity builds take CUDA only from release 3.31.
function(unite_for_an_install sources_variable)
  if(NOT SKBUILD)
    return()
  endif()
  set(index 0)
  foreach(source IN LISTS ${sources_variable})
    math(EXPR index "(${index} + 1) % 4")
    string(APPEND text_${index} "#include \"${source}\"\n")
  endforeach()
  foreach(index RANGE 3)
    file(CONFIGURE OUTPUT kernels_${index}.cu CONTENT "${text_${index}}")
    list(APPEND united ${PROJECT_BINARY_DIR}/kernels_${index}.cu)
  endforeach()
  set(${sources_variable} ${united} PARENT_SCOPE)
endfunction()

function(add_device_library name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/native/kernels)
  target_compile_options(${name} PRIVATE
      -std=c++20 # CMAKE_CUDA_STANDARD knows 20 only from CMake 3.25.2.
      --fmad=false # One formula gives the same bits wherever it is inlined.
      --expt-relaxed-constexpr
      -UNDEBUG # Device assertions report bad targets, in every build.
      -Xfatbin=-compress-all)
  cache_objects(${name} CUDA "${TOOLS}" ${PROJECT_SOURCE_DIR}/native/kernels ${generated}/cuda
      ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include ${CMAKE_CURRENT_FUNCTION_LIST_FILE})
endfunction()

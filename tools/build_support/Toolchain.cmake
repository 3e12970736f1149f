# Asks the user's torch what to compile against. find_package(Torch) is of no use here: it insists
# on a complete CUDA toolkit. toolchain.py lists the variables that this file defines.

set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Runs `python -m <arguments>` from the project's root, and stops the build if that fails.
function(run_with_torch module)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m tools.build_support.user_torch ${module} ${ARGN}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    RESULT_VARIABLE status
    ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    # CMake re-wraps every line of a message that is not indented.
    string(REPLACE "\n" "\n " errors "${errors}")
    message(FATAL_ERROR "${module} failed:\n ${errors}")
  endif()
endfunction()

run_with_torch(tools.build_support.toolchain
    --version=${PROJECT_VERSION} --cuda=${FLASHLOSS_CUDA} --output=${PROJECT_BINARY_DIR}
    --architectures ${TORCH_CUDA_ARCH_LIST})
include(${PROJECT_BINARY_DIR}/toolchain.cmake)

# torch's extensions read this variable.
if("$ENV{MAX_JOBS}" MATCHES "[1-9][0-9]*" AND NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  set(CMAKE_JOB_POOLS compilers=${CMAKE_MATCH_0})
  set(CMAKE_JOB_POOL_COMPILE compilers)
endif()

# How compiled objects are reused. A development build keeps its folder and may use ccache. pip
# builds in a new folder each time, where ccache would only fill up, so it goes through cache.py.

find_program(CCACHE ccache)
if(CCACHE AND NOT SKBUILD)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# The objects are reused until `tools`, a flag, or one of the files or folders after it changes.
function(cache_objects target language tools)
  if(SKBUILD AND CACHE_FOLDER)
    # cache.py skips the flags that hold a path. Those of the user count, and ours do not.
    string(STRIP "${CMAKE_${language}_FLAGS_INIT}" our_flags)
    string(REPLACE "${our_flags}" "" flags "${CMAKE_${language}_FLAGS}")
    string(SHA256 tools "${tools} ${flags}$ENV{${language}FLAGS}")
    # It comes first, so that an object which another launcher rejects is not kept.
    set_property(TARGET ${target} PROPERTY ${language}_COMPILER_LAUNCHER
        ${Python_EXECUTABLE} -IS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cache.py
        --folder ${CACHE_FOLDER} --tools ${tools}
        --sources ${ARGN} ${PROJECT_SOURCE_DIR}/CMakeLists.txt
        --command ${CMAKE_${language}_COMPILER_LAUNCHER})
  endif()
endfunction()

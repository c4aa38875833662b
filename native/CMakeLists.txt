# A call must fit a stack of 64 KiB.
if(PYNORM_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wframe-larger-than=16384>")
endif()

file(GLOB core CONFIGURE_DEPENDS core/*.cpp)
add_library(pynorm STATIC ${core})
add_library(pynorm::pynorm ALIAS pynorm)
target_compile_features(pynorm PUBLIC cxx_std_17)
target_include_directories(pynorm
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE . core)

add_subdirectory(cpu)
if(PYNORM_HAS_CUDA)
  add_subdirectory(cuda)
endif()

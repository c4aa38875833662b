# A call must fit a stack of 64 KiB.
if(PYNORM_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wframe-larger-than=16384>")
endif()

add_library(pynorm STATIC
  core/canonical_channel.cpp core/canonical_feature.cpp core/canonical_group.cpp
  core/checks.cpp core/layout.cpp core/operands.cpp core/overlap.cpp core/parameter_layout.cpp
  core/pynorm.cpp core/shapes.cpp core/staging.cpp)
add_library(pynorm::pynorm ALIAS pynorm)
target_compile_features(pynorm PUBLIC cxx_std_17)
target_include_directories(pynorm
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE . core)

add_subdirectory(cpu)
if(PYNORM_HAS_CUDA)
  add_subdirectory(cuda)
endif()

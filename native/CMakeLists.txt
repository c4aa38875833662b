add_library(pynorm STATIC
  canonical_channel.cpp canonical_feature.cpp checks.cpp layout.cpp overlap.cpp pynorm.cpp
  staging.cpp)
add_library(pynorm::pynorm ALIAS pynorm)
target_compile_features(pynorm PUBLIC cxx_std_17)
target_include_directories(pynorm
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

add_subdirectory(cpu)
if(PYNORM_HAS_CUDA)
  add_subdirectory(cuda)
endif()

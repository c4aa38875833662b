cmake_minimum_required(VERSION 3.24)
project(pynorm VERSION 0.2.0 LANGUAGES CXX)

option(PYNORM_PYTHON "Build the Python modules" OFF)
option(PYNORM_OPENMP "Use OpenMP where the compiler has it" ON)
option(PYNORM_TESTS "Build the C++ tests" OFF)
option(PYNORM_BENCHMARKS "Build the C++ benchmarks, with Google Benchmark" OFF)
option(PYNORM_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Contraction would let the compiler choose the rounding. The other two flags change no value; they
# let loops with square roots and comparisons vectorize.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")
if(PYNORM_WERROR)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()

if(PYNORM_PYTHON)
  include(cmake/python.cmake)
endif()

if(PYNORM_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(PYNORM_OPENMP AND OpenMP_CXX_FOUND)
  set(PYNORM_HAS_OPENMP ON)
else()
  message(WARNING "Building without OpenMP: pynorm will use one thread.")
endif()

include(cmake/cuda.cmake)

add_subdirectory(native)
include(cmake/install.cmake)

if(PYNORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(PYNORM_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()

if(PYNORM_PYTHON)
  pynorm_add_module(_core pynorm/_binding/core.pyx pynorm Python::NumPy)
  target_sources(_core PRIVATE native/xla/handlers.cpp native/xla/options.cpp)
  target_compile_definitions(_core PRIVATE PYNORM_VERSION="${PROJECT_VERSION}")
  if(PYNORM_HAS_CUDA)
    pynorm_add_module(_cuda pynorm/_binding/cuda.pyx pynorm::cuda)
  endif()
endif()

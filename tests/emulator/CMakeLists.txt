# A stand-in for pynorm._cuda: the same sources, built by the host compiler.
cmake_minimum_required(VERSION 3.24)
project(pynorm_emulator LANGUAGES CXX)

set(TOOLKIT_HEADERS "" CACHE PATH "The folder of the CUDA toolkit that holds cuda_fp16.h")
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)

file(GLOB binding CONFIGURE_DEPENDS ${root}/pynorm/_binding/cuda*)
add_custom_command(
  OUTPUT _cuda.cpp
  COMMAND Python::Interpreter -m cython -3 --cplus --module-name pynorm._cuda
          ${root}/pynorm/_binding/cuda.pyx -o _cuda.cpp
  DEPENDS ${binding}
  VERBATIM)

file(GLOB kernels CONFIGURE_DEPENDS ${root}/native/cuda/*/*.cu *.cu)
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-fsanitize=alignment;-fno-strict-aliasing;-Wno-unknown-pragmas")

# The little that the kernels' launches call.
list(APPEND core stage_set.cpp shapes.cpp operands.cpp layout.cpp)
list(TRANSFORM core PREPEND ${root}/native/core/)
add_library(core STATIC ${core})
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(core PRIVATE ${root}/native/include)

Python_add_library(_cuda MODULE
  _cuda.cpp contexts.cpp fiber.cpp grid.cpp memory.cpp nccl_double.cpp runtime.cpp streams.cpp
  ${kernels})
target_include_directories(_cuda
  PRIVATE include ${root}/native ${root}/native/core ${root}/native/cuda/nccl
          ${root}/native/include ${root}/pynorm/_binding)
target_include_directories(_cuda SYSTEM PRIVATE ${TOOLKIT_HEADERS})
# Symbols stay visible, so that the log can name a kernel.
target_compile_options(_cuda PRIVATE -O1 -Wall -Wextra -ffp-contract=off -fno-semantic-interposition
                                     -fvisibility-inlines-hidden)
target_link_libraries(_cuda PRIVATE core ${CMAKE_DL_LIBS})
# Where PyTorch has loaded the real runtime, calls must still reach the emulated one.
target_link_options(_cuda PRIVATE -Wl,-Bsymbolic)

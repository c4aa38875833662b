file(GLOB drivers CONFIGURE_DEPENDS channel/*.cpp feature/*.cpp general/*.cpp lanes/*.cpp runtime/*.cpp)
target_sources(pynorm PRIVATE ${drivers})

find_package(Threads REQUIRED)
target_link_libraries(pynorm PRIVATE Threads::Threads)
if(PYNORM_HAS_OPENMP)
  target_link_libraries(pynorm PRIVATE OpenMP::OpenMP_CXX)
endif()

# Without the first two, GCC keeps sums on the stack while it has registers to spare. The third
# moves a kernel's choices of prefetching and streaming out of its loops.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(gcc_tuning -fira-region=one -fno-tree-ter --param=max-unswitch-insns=120)
endif()

# The kernels are compiled once per instruction set, each into a namespace of its own.
function(pynorm_add_isa isa)
  add_library(pynorm_${isa} OBJECT
    kernels/backward.cpp kernels/forward.cpp kernels/general.cpp kernels/lanes.cpp
    kernels/quantize.cpp kernels/table.cpp kernels/transpose.cpp)
  target_include_directories(pynorm_${isa} PRIVATE .. ../core ../include)
  target_compile_definitions(pynorm_${isa} PRIVATE PYNORM_ISA=${isa})
  target_compile_options(pynorm_${isa} PRIVATE ${ARGN} ${gcc_tuning})
  target_sources(pynorm PRIVATE $<TARGET_OBJECTS:pynorm_${isa}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  pynorm_add_isa(neon)
else()
  pynorm_add_isa(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  pynorm_add_isa(avx2 -mavx2 -mfma -mf16c)
  pynorm_add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi2)
endif()

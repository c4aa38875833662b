find_package(benchmark REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(benchmark_cpu operators.cpp cpu.cpp floor.cpp)
target_link_libraries(benchmark_cpu PRIVATE pynorm::pynorm benchmark::benchmark OpenMP::OpenMP_CXX)
set_source_files_properties(floor.cpp PROPERTIES COMPILE_OPTIONS -march=native)

find_package(dnnl 3.13 CONFIG QUIET)
if(dnnl_FOUND)
  message(STATUS "pynorm: timing oneDNN ${dnnl_VERSION} in benchmark_cpu")
  target_sources(benchmark_cpu PRIVATE onednn.cpp)
  target_link_libraries(benchmark_cpu PRIVATE DNNL::dnnl)
endif()

if(PYNORM_HAS_CUDA)
  add_executable(benchmark_cuda operators.cpp cuda.cpp)
  target_link_libraries(benchmark_cuda PRIVATE pynorm::cuda benchmark::benchmark CUDA::cudart_static)
endif()

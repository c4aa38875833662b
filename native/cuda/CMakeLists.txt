file(GLOB sources CONFIGURE_DEPENDS */*.cu)
add_library(pynorm_cuda STATIC ${sources})
add_library(pynorm::cuda ALIAS pynorm_cuda)
set_target_properties(pynorm_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY None OPTIMIZE_DEPENDENCIES ON)
target_include_directories(pynorm_cuda PRIVATE .. ../core)
# The static runtime loads the driver on first use, so the library also loads where there is none.
target_link_libraries(pynorm_cuda PUBLIC pynorm PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
# Every fused multiply-add is written out, so that all kernels round a formula the same way.
target_compile_options(pynorm_cuda PRIVATE --fmad=false -Xcompiler=-Wall,-Wextra)

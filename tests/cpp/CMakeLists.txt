add_executable(kernels_test kernels_test.cpp)
target_link_libraries(kernels_test PRIVATE pynorm::pynorm)
add_test(NAME kernels COMMAND kernels_test)

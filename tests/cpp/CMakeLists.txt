add_executable(kernels_test kernels_test.cpp)
target_link_libraries(kernels_test PRIVATE pynorm::pynorm)
add_test(NAME kernels COMMAND kernels_test)

add_executable(forms_test forms_test.cpp)
target_link_libraries(forms_test PRIVATE pynorm::pynorm)
add_test(NAME forms COMMAND forms_test)

add_executable(statistics_test statistics_test.cpp)
target_link_libraries(statistics_test PRIVATE pynorm::pynorm)
add_test(NAME statistics COMMAND statistics_test)

add_executable(quota_test quota_test.cpp)
target_include_directories(quota_test PRIVATE ${PROJECT_SOURCE_DIR}/native)
target_link_libraries(quota_test PRIVATE pynorm::pynorm)
add_test(NAME quota COMMAND quota_test)

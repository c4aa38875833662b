cmake_minimum_required(VERSION 3.24)
project(layer_norm_example LANGUAGES CXX)

find_package(pynorm REQUIRED)
add_executable(layer_norm layer_norm.cpp)
target_link_libraries(layer_norm PRIVATE pynorm::pynorm)

cmake_minimum_required(VERSION 3.16)
project(intervals CXX)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)

add_executable(intervals intervals.cpp)
target_compile_features(intervals PRIVATE cxx_std_17)
target_link_libraries(intervals PRIVATE openvino::runtime)

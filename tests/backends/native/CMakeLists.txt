cmake_minimum_required(VERSION 3.18...3.31)
project(qfast_runner LANGUAGES CXX)

find_package(Threads REQUIRED)
add_subdirectory(../../../csrc csrc)
add_executable(runner runner.cpp)
target_link_libraries(runner PRIVATE qfast_cpu Threads::Threads)

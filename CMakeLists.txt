cmake_minimum_required(VERSION 3.18...3.31)
project(qfast LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp)
target_link_libraries(_native PRIVATE qfast_cpu)
install(TARGETS _native LIBRARY DESTINATION qfast)

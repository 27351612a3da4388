cmake_minimum_required(VERSION 3.18...3.31)
project(qfast LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

nanobind_add_module(_native NOMINSIZE csrc/cpu/module.cpp)
target_link_libraries(_native PRIVATE qfast_cpu)
install(TARGETS _native LIBRARY DESTINATION qfast)

# This leaves the CUDA module there, or a note of why there is none.
set(cuda_output ${CMAKE_CURRENT_BINARY_DIR}/cuda-output)
add_custom_target(cuda ALL VERBATIM USES_TERMINAL
  COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONSAFEPATH  # the script imports its neighbour
    ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/build_support/build_cuda.py
    ${CMAKE_COMMAND} ${CMAKE_CURRENT_BINARY_DIR}/cuda ${cuda_output}
    -G${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -Dnanobind_DIR=${nanobind_DIR})
install(DIRECTORY ${cuda_output}/ DESTINATION qfast)

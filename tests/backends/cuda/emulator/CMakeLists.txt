# The CUDA module, from its own source, for the host and under ASan and UBSan.
cmake_minimum_required(VERSION 3.18...3.31)
project(qfast_emulator LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

include(../../../../csrc/cuda/sources.cmake)
set_source_files_properties(${qfast_cuda_sources} PROPERTIES LANGUAGE CXX)
nanobind_add_module(_cuda_native NOMINSIZE NOSTRIP ${qfast_cuda_sources} emulator.cpp)
target_include_directories(_cuda_native PRIVATE . ../../../../csrc)
target_compile_definitions(_cuda_native PRIVATE QFAST_ISA=gpu)
# The checks left out are slow, and ASan sees any access through such a pointer.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=null,pointer-overflow,object-size,vptr
  -fno-sanitize-recover=all)
target_compile_options(_cuda_native PRIVATE ${sanitizers} -O1 -g1 -Wall -Wextra -ffp-contract=off)
target_link_options(_cuda_native PRIVATE ${sanitizers})

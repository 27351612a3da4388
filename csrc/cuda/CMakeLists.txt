# The CUDA module is a project of its own, so that its failure need not fail the CPU's build.
# build_support/build_cuda.py runs it.
cmake_minimum_required(VERSION 3.24...3.31)
project(qfast_cuda LANGUAGES CXX CUDA)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

include(sources.cmake)
nanobind_add_module(_cuda_native NOMINSIZE ${qfast_cuda_sources})
target_include_directories(_cuda_native PRIVATE .. ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_cuda_native PRIVATE QFAST_ISA=gpu)
# A product and a sum must round apart. Subnormals and division are exact by default.
target_compile_options(_cuda_native PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --fmad=false>)
set_target_properties(_cuda_native PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
if(NOT WIN32)
  # This runtime and torch's must never bind to each other's symbols.
  target_link_options(_cuda_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _cuda_native LIBRARY DESTINATION .)

# qfast_cpu: the kernels, once for each instruction set, and the code that drives them.
# It needs no Python, so the tests also build it for other machines and under sanitizers.

add_library(qfast_options INTERFACE)
target_compile_features(qfast_options INTERFACE cxx_std_17)
target_include_directories(qfast_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
if(NOT MSVC)
  target_compile_options(qfast_options INTERFACE -Wall -Wextra -Wno-psabi -fvisibility=hidden
    -ffp-contract=off)
  # Every product there that feeds a sum is exact, or is part of an approximation whose error bound
  # holds either way. So fusing the two, which saves a third of the time, changes no result.
  set_source_files_properties(cpu/enclose_loops.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports the deliberately undefined operands inside its own AVX-512 intrinsics.
  target_compile_options(qfast_options INTERFACE -Wno-maybe-uninitialized -Wno-uninitialized)
  # Without this GCC leaves each chain of Philox, or of a matrix unit, in one piece, and the
  # processor waits on it.
  set_source_files_properties(cpu/random_words.cpp cpu/unit_loops.cpp PROPERTIES
    COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

add_library(qfast_cpu STATIC
  call/plan.cpp cpu/bits.cpp cpu/blocks.cpp cpu/buckets.cpp cpu/job.cpp cpu/matmul.cpp
  cpu/noise.cpp cpu/packing.cpp cpu/search.cpp cpu/stage.cpp cpu/system.cpp cpu/tiling.cpp
  cpu/rotation.cpp cpu/transpose.cpp cpu/vdpbf16ps.cpp cpu/worker.cpp cpu/arithmetic.cpp)
target_link_libraries(qfast_cpu PUBLIC qfast_options)
set_target_properties(qfast_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)

set(QFAST_SKIP_BUILDS "" CACHE STRING "Vector builds to leave out, from: avx512;avx2;neon")

function(qfast_add_build name vector_bytes)
  if(name IN_LIST QFAST_SKIP_BUILDS)
    return()
  endif()
  string(TOUPPER ${name} upper)
  target_compile_definitions(qfast_cpu PRIVATE QFAST_BUILDS_${upper})
  add_library(qfast_${name} OBJECT
    cpu/code_loops.cpp cpu/conversions.cpp cpu/enclose_loops.cpp cpu/fused_loops.cpp cpu/kernels.cpp
    cpu/random_words.cpp cpu/round_loops.cpp cpu/scale_loops.cpp cpu/sum_loops.cpp
    cpu/table_loops.cpp cpu/tile_loops.cpp cpu/unit_loops.cpp)
  target_link_libraries(qfast_${name} PRIVATE qfast_options)
  set_target_properties(qfast_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(qfast_${name} PRIVATE
    QFAST_ISA=${name} QFAST_LANES="cpu/lanes_${name}.h" QFAST_VECTOR_BYTES=${vector_bytes})
  target_compile_options(qfast_${name} PRIVATE ${ARGN})
  target_sources(qfast_cpu PRIVATE $<TARGET_OBJECTS:qfast_${name}>)
endfunction()

qfast_add_build(scalar 0)

# The vector builds use GCC's and Clang's vector types.
if(NOT MSVC AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    qfast_add_build(avx2 32 -mavx2 -mf16c -mfma)
    qfast_add_build(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    qfast_add_build(neon 16)
  endif()
endif()

# The tests' emulator builds these too. The slowest to compile come first.
set(qfast_cuda_sources
  general.cu lean.cu dense.cu matmul.cu survey.cu tensor_core.cu arithmetic.cu maxima.cu
  transfer.cu tiles.cpp job.cpp module.cpp ../call/plan.cpp)
list(TRANSFORM qfast_cuda_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

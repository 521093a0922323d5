# Decides whether to build the CUDA kernels, and for which cards. Sets RAYGRID_WITH_CUDA.

set(RAYGRID_WITH_CUDA OFF)
if(NOT RAYGRID_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")
  if(RAYGRID_NVCC)
    set(CMAKE_CUDA_COMPILER "${RAYGRID_NVCC}" CACHE FILEPATH "CUDA compiler")
  elseif(RAYGRID_CUDA STREQUAL "AUTO")
    message(STATUS "No nvcc of CUDA 12.1 or later was found: building for the CPU only")
    return()
  else()
    message(FATAL_ERROR "RAYGRID_CUDA is on, but no nvcc of CUDA 12.1 or later was found")
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  if(cards AND NOT failed)
    list(REMOVE_DUPLICATES cards)
    string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${cards}")
  else()
    # No card to build for: Hopper's code, and PTX that a driver compiles for any other.
    set(CMAKE_CUDA_ARCHITECTURES "75-virtual;90")
  endif()
endif()

enable_language(CUDA)
# The runtime must be this compiler's own. PyPI's has no libcudart.so, and without this line CMake
# would take another toolkit's, or fail where there is none.
find_library(CUDA_CUDART NAMES cudart cudart_static NAMES_PER_DIR
             PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} NO_DEFAULT_PATH)
find_package(CUDAToolkit 12.1 REQUIRED)
# CMake 3.25 does not know that nvcc speaks C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(RAYGRID_WITH_CUDA ON)

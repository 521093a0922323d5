# Decides whether to build the CUDA kernels, and for which cards. Sets RAYGRID_WITH_CUDA.

set(RAYGRID_WITH_CUDA OFF)
if(NOT RAYGRID_CUDA)
  return()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")
raygrid_named_architectures(named)
raygrid_named_nvcc(nvcc)
if(NOT nvcc)
  raygrid_find_nvcc(nvcc passed_over)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler")
    if(passed_over)
      message(STATUS "These compilers were passed over:${passed_over}")
    endif()
  elseif(NOT RAYGRID_CUDA STREQUAL "AUTO" OR named)
    message(FATAL_ERROR "CUDA code was asked for, but no nvcc of CUDA 12.1 or later can build it. "
                        "Name one in CUDACXX, or set RAYGRID_CUDA=OFF.${passed_over}")
  else()
    message(WARNING "Building for the CPU only, since no nvcc of CUDA 12.1 or later works here."
                    "${passed_over}")
    return()
  endif()
endif()

if(named)
  set(CMAKE_CUDA_ARCHITECTURES "${named}")
else()
  raygrid_choose_architectures(CMAKE_CUDA_ARCHITECTURES "${nvcc}")
  message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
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

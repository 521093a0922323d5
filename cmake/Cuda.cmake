# Decides whether to build the CUDA kernels, and for which cards. Sets RAYGRID_WITH_CUDA.

set(RAYGRID_WITH_CUDA OFF)
if(NOT RAYGRID_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # Looks only where build_backend.py does, or the compiler that it fetched could go unused.
  set(homes $ENV{CUDA_HOME} $ENV{CUDA_PATH})
  if(NOT homes)
    set(homes /usr/local/cuda)
  endif()
  find_program(RAYGRID_NVCC nvcc HINTS ${homes} PATH_SUFFIXES bin NO_CMAKE_SYSTEM_PATH)
  if(NOT RAYGRID_NVCC AND Python_EXECUTABLE)
    # NVIDIA's packages on PyPI, which build_backend.py asks for.
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
                    OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
    foreach(folder IN LISTS python_path)
      file(GLOB packages "${folder}/nvidia/cu[0-9]*")
      find_program(RAYGRID_NVCC nvcc PATHS ${packages} PATH_SUFFIXES bin NO_DEFAULT_PATH)
    endforeach()
  endif()
  if(RAYGRID_NVCC)
    set(CMAKE_CUDA_COMPILER "${RAYGRID_NVCC}" CACHE FILEPATH "CUDA compiler")
  elseif(RAYGRID_CUDA STREQUAL "AUTO")
    message(STATUS "nvcc was not found: building for the CPU only")
    return()
  else()
    message(FATAL_ERROR "RAYGRID_CUDA is on, but nvcc was not found")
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
find_package(CUDAToolkit 12.1 REQUIRED)
# CMake 3.25 does not know that nvcc speaks C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(RAYGRID_WITH_CUDA ON)

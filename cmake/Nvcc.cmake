# Sets RAYGRID_NVCC to the first nvcc that is new enough. It must search the machine as
# build_backend.py does, or the compiler that was fetched could go unused.

function(raygrid_check_nvcc usable nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9]+\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.1)
    message(STATUS "Passing over ${nvcc}, which is not of CUDA 12.1 or later")
    set(${usable} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(homes $ENV{CUDA_HOME} $ENV{CUDA_PATH})
if(NOT homes)
  set(homes /usr/local/cuda)
endif()
list(TRANSFORM homes APPEND /bin)
find_program(RAYGRID_NVCC nvcc HINTS ${homes} ENV PATH NO_DEFAULT_PATH VALIDATOR raygrid_check_nvcc)

if(NOT RAYGRID_NVCC AND Python_EXECUTABLE)
  # NVIDIA's packages on PyPI, which build_backend.py asks for.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
                  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
  foreach(folder IN LISTS python_path)
    file(GLOB packages "${folder}/nvidia/cu[0-9]*")
    find_program(RAYGRID_NVCC nvcc PATHS ${packages} PATH_SUFFIXES bin NO_DEFAULT_PATH)
  endforeach()
endif()

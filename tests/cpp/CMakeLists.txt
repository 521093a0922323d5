# Unit tests of the core's internals, on the CPU. scripts/test-cpp builds and runs them.
cmake_minimum_required(VERSION 3.25)
project(raygrid_unit_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(sources common/cpu.cpp common/scan.cpp common/sort.cpp mesh/bvh_build.cpp mesh/bvh_update.cpp
  mesh/tlas.cpp standalone/cpu_context.cpp)
list(TRANSFORM sources PREPEND "${root}/src/")
add_executable(unit_tests bvh_build_test.cpp marcher_test.cpp traversal_test.cpp ${sources})
target_include_directories(unit_tests PRIVATE "${root}/include" "${root}/src")
target_compile_definitions(unit_tests PRIVATE RAYGRID_CUDA_ARCHITECTURES="")
# Watertightness needs each product rounded as it is written.
target_compile_options(unit_tests PRIVATE -O1 -Wall -Wextra -Wno-psabi -ffp-contract=off)
target_link_libraries(unit_tests PRIVATE GTest::gtest_main Threads::Threads)

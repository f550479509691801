cmake_minimum_required(VERSION 3.19)
project(elastic_comm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import nanobind, numpy; print(nanobind.cmake_dir(), numpy.get_include(), sep=';', end='')"
  OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
list(GET found 0 nanobind_ROOT)
list(GET found 1 numpy_include)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS engine/*.cpp)
nanobind_add_module(_engine NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_engine PRIVATE engine)
target_include_directories(_engine SYSTEM PRIVATE "${numpy_include}")
# Fused multiply-adds would round differently from one CPU to the next.
target_compile_options(_engine PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(_engine PRIVATE Threads::Threads)
if(SANITIZE)
  target_compile_options(_engine PRIVATE -fsanitize=${SANITIZE} -g -fno-omit-frame-pointer)
  target_link_options(_engine PRIVATE -fsanitize=${SANITIZE})
endif()

install(TARGETS _engine LIBRARY DESTINATION elastic_comm/core)

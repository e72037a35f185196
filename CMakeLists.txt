cmake_minimum_required(VERSION 3.18)
project(braidflow LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOSTRIP NOMINSIZE
  native/allocator.cpp native/chain.cpp native/pool.cpp native/profiler.cpp native/vm.cpp native/vm_control.cpp
  native/python/debugging.cpp native/python/entry_point.cpp native/python/handle.cpp native/python/module.cpp
  native/python/plan.cpp native/python/storage.cpp native/python/waits.cpp)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION braidflow)

cmake_minimum_required(VERSION 3.21)
project(bwe_models LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
option(BWE_PROGRAMS "Build each model's example and benchmark" ${PROJECT_IS_TOP_LEVEL})
option(BWE_BATCH "Build each model's library for batches of streams" OFF)

# Every model that was exported to this folder has a folder of its own.
file(GLOB models CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" bwe_*/bwe_kernels.h)
foreach(model IN LISTS models)
  get_filename_component(folder "${model}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()

include(GNUInstallDirs)

function(bwe_add_library name)
  add_library(bwe_${name} ${ARGN})
  add_library(bwe::${name} ALIAS bwe_${name})
  set_target_properties(bwe_${name} PROPERTIES
    C_STANDARD 11 EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON PUBLIC_HEADER include/bwe_${name}.h)
  target_include_directories(bwe_${name} PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  # Unoptimised kernels cannot keep up with real time, so these flags apply to a debug build too.
  target_compile_options(bwe_${name} PRIVATE @flags@)
  target_link_libraries(bwe_${name} PRIVATE m)
  install(TARGETS bwe_${name} EXPORT @prefix@)
endfunction()

bwe_add_library(@name@ model.c weights.c)
if(BWE_BATCH)
  bwe_add_library(@name@_batch batch.c batch_weights.c)
  target_link_libraries(@prefix@_batch PUBLIC @prefix@)
endif()
install(EXPORT @prefix@ NAMESPACE bwe:: FILE @prefix@-config.cmake DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/@prefix@")

if(BWE_PROGRAMS)
  foreach(program example bench)
    add_executable(@prefix@_${program} ${program}.c)
    set_target_properties(@prefix@_${program} PROPERTIES C_STANDARD 11 RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
    target_link_libraries(@prefix@_${program} PRIVATE @prefix@ m)
  endforeach()
endif()

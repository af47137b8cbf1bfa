include(GNUInstallDirs)

add_library(@prefix@ model.c weights.c)
add_library(bwe::@name@ ALIAS @prefix@)
set_target_properties(@prefix@ PROPERTIES
  C_STANDARD 11 EXPORT_NAME @name@ POSITION_INDEPENDENT_CODE ON PUBLIC_HEADER include/@prefix@.h)
target_include_directories(@prefix@ PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
# Unoptimised kernels cannot keep up with real time, so these flags apply to a debug build too.
target_compile_options(@prefix@ PRIVATE @flags@)
target_link_libraries(@prefix@ PRIVATE m)

install(TARGETS @prefix@ EXPORT @prefix@)
install(EXPORT @prefix@ NAMESPACE bwe:: FILE @prefix@-config.cmake DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/@prefix@")

if(BWE_PROGRAMS)
  foreach(program example bench)
    add_executable(@prefix@_${program} ${program}.c)
    set_target_properties(@prefix@_${program} PROPERTIES C_STANDARD 11 RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
    target_link_libraries(@prefix@_${program} PRIVATE @prefix@ m)
  endforeach()
endif()

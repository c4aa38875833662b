# The C++ package: static libraries, one header, and what find_package(pynorm) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries pynorm)
if(PYNORM_HAS_CUDA)
  set_target_properties(pynorm_cuda PROPERTIES EXPORT_NAME cuda)
  list(APPEND libraries pynorm_cuda)
endif()
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/pynorm)

configure_file(cmake/pynorm-config.cmake.in pynorm-config.cmake @ONLY)
write_basic_package_version_file(pynorm-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS ${libraries} EXPORT pynorm-targets ARCHIVE COMPONENT cpp
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES native/include/pynorm.h TYPE INCLUDE COMPONENT cpp)
install(EXPORT pynorm-targets NAMESPACE pynorm:: DESTINATION ${package} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/pynorm-config.cmake
              ${PROJECT_BINARY_DIR}/pynorm-config-version.cmake
        DESTINATION ${package} COMPONENT cpp)

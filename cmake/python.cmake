find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

# pynorm_add_module(<name> <pyx> <libraries>...) builds the extension module pynorm.<name>.
function(pynorm_add_module name pyx)
  cmake_path(ABSOLUTE_PATH pyx)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  file(GLOB included CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pynorm/_binding/*.px[di])
  add_custom_command(
    OUTPUT ${generated}
    COMMAND Python::Interpreter -m cython -3 --cplus -I ${PROJECT_SOURCE_DIR}
            --module-name pynorm.${name}
            $<$<BOOL:${PYNORM_WERROR}>:--warning-errors> ${pyx} -o ${generated}
    DEPENDS ${pyx} ${included}
    COMMAND_EXPAND_LISTS VERBATIM)
  Python_add_library(${name} MODULE WITH_SOABI ${generated})
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_include_directories(${name} PRIVATE native native/core pynorm/_binding)
  target_compile_definitions(${name} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION
                                             NPY_TARGET_VERSION=NPY_1_22_API_VERSION)
  install(TARGETS ${name} LIBRARY DESTINATION pynorm COMPONENT python)
endfunction()

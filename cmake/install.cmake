# The rules for `cmake --install`, and for the Debian package that `cpack` makes of the same files.
# They find each other by relative paths, so an installation works under any prefix and can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(summary "Messages, one-sided access and collectives in host and GPU memory")
set(generated ${PROJECT_BINARY_DIR}/package)

install(TARGETS warpline EXPORT warpline INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warpline TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/warpline RENAME copyright)

if(WARPLINE_TOOL)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  # One run path serves the build folder too. To make room for another, CMake would pad it with an
  # empty entry, which the loader takes for the current folder.
  set_target_properties(warpline_tool PROPERTIES
    INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/${bin_to_lib}"
    INSTALL_RPATH_USE_LINK_PATH ON
    BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS warpline_tool EXPORT warpline)
  set_target_properties(warpline_tool PROPERTIES EXPORT_NAME tool)
endif()

# Its headers have libmp's names, so they get a folder that only its users search.
if(WARPLINE_LIBMP)
  set(mp_headers ${CMAKE_INSTALL_INCLUDEDIR}/warpline-mp)
  install(TARGETS warpline_mp EXPORT warpline INCLUDES DESTINATION ${mp_headers})
  install(DIRECTORY compat/libmp/include/ DESTINATION ${mp_headers})
endif()

# It has NCCL's own name, so it gets a folder that the loader never searches.
if(TARGET warpline_nccl)
  install(TARGETS warpline_nccl LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/warpline)
endif()

# The libraries link no other package, so the exported targets are the whole of ours.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/warpline)
install(EXPORT warpline NAMESPACE warpline:: FILE warpline-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(${generated}/warpline-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/warpline-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/warpline.pc.in ${generated}/warpline.pc @ONLY)
install(FILES ${generated}/warpline.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
if(WARPLINE_LIBMP)
  configure_file(cmake/warpline-mp.pc.in ${generated}/warpline-mp.pc @ONLY)
  install(FILES ${generated}/warpline-mp.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME warpline)
set(CPACK_PACKAGE_CONTACT "Warpline developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${summary})
set(CPACK_PACKAGE_DESCRIPTION
    "Warpline moves data between processes over shared memory, CUDA IPC, TCP and
RDMA. This package has the library, its C, C++ and CUDA headers, and the
warpline command.")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)  # It also has the package run ldconfig.
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# These are loaded at run time. Without the first, `warpline run` and `warpline bench` cannot bind.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libhwloc15)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libpmix2 | libpmix2t64")
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)

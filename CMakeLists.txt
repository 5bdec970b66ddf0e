cmake_minimum_required(VERSION 3.25)
project(lazuli LANGUAGES CXX)

option(LAZULI_WERROR "Treat warnings as errors" OFF)
option(LAZULI_CPP_TESTS "Build the C++ tests, which need GoogleTest" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${LAZULI_WERROR})
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

include(cmake/Dependencies.cmake)

# A layer is a folder of src. It is reached through a link in a folder of its own, so that it can include only
# the layers that it names. Object libraries, because operators register themselves and nothing refers to them.
function(add_layer name)
  file(GLOB sources CONFIGURE_DEPENDS "src/${name}/*.cpp")
  add_library(${name} OBJECT ${sources})
  set(folder "${PROJECT_BINARY_DIR}/include/${name}")
  file(MAKE_DIRECTORY "${folder}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/${name}" "${folder}/${name}" SYMBOLIC)
  target_include_directories(${name} PUBLIC "${folder}")
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

add_layer(base fmt_headers Threads::Threads)
add_layer(pjrt base pjrt_headers ${CMAKE_DL_LIBS})
add_layer(hlo base)
add_layer(lower hlo)
add_layer(graph hlo pjrt)
add_layer(kernels hlo pjrt)
add_layer(aten lower kernels graph torch_libraries)
add_layer(bindings aten Python::Module torch_python)

set_property(SOURCE src/graph/disk_cache.cpp PROPERTY COMPILE_DEFINITIONS
                                                      LAZULI_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")

# The kernels' loops need these to be vectorised. None of them changes a result.
target_link_libraries(kernels PRIVATE ffi_headers torch_libraries)
target_compile_options(kernels PRIVATE $<$<CONFIG:Release>:-O3> -fopenmp-simd -fno-math-errno)

# Lowerings run once for each new shape, so they are built for size, which takes half the time.
target_compile_options(lower PRIVATE $<$<CONFIG:Release>:-Os>)
target_compile_options(bindings PRIVATE $<$<CONFIG:Release>:-Os>)

add_library(_XLAC MODULE)
target_link_libraries(_XLAC PRIVATE base pjrt hlo lower kernels graph aten bindings)
target_link_options(_XLAC PRIVATE -Wl,--as-needed)
# No run path: the package imports torch first, which loads its libraries.
set_target_properties(_XLAC PROPERTIES PREFIX "" SUFFIX ".${Python_SOABI}.so")

file(CONFIGURE OUTPUT _build_info.py CONTENT
     "VERSION = \"@SKBUILD_PROJECT_VERSION_FULL@\"\nTORCH_VERSION = \"@TORCH_VERSION@\"\n" @ONLY)
install(TARGETS _XLAC LIBRARY DESTINATION torch_xla)
install(FILES "${PROJECT_BINARY_DIR}/_build_info.py" DESTINATION torch_xla)

if(LAZULI_CPP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

cmake_minimum_required(VERSION 3.25)
project(lazuli LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "Lazuli cannot be built, because there is no C++ compiler: install g++ 12 or later, or a wheel.")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Lazuli cannot be built, because g++ is ${CMAKE_CXX_COMPILER_VERSION}: name 12 or later in CXX.")
endif()

option(LAZULI_WERROR "Treat warnings as errors" OFF)
# Most of a file's build goes on parsing the same headers and instantiating the same templates.
option(CMAKE_UNITY_BUILD "Compile the files of a folder together. Off, one changed file rebuilds sooner" ON)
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

# Joins up to 18 files of a folder into one unit. Larger units leave cores idle, and need several GiB each.
function(compile_by_folder target)
  set_property(TARGET ${target} PROPERTY UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    list(LENGTH earlier_in_${folder} position)
    list(APPEND earlier_in_${folder} "${source}")
    math(EXPR unit "${position} / 18")
    set_property(SOURCE "${source}" PROPERTY UNITY_GROUP ${folder}_${unit})
  endforeach()
endfunction()

# A layer is a folder of src, and its name is the folder's with _ for /. It is reached through a link in a folder
# of its own, so that it can include only the layers that it names. Object libraries, because operators register
# themselves and nothing refers to them.
function(add_layer path)
  string(REPLACE "/" "_" name "${path}")
  set(patterns "src/${path}/*.cpp")
  if(path MATCHES "/")
    list(APPEND patterns "src/${path}/*/*.cpp")
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} OBJECT ${sources})
  compile_by_folder(${name} ${sources})
  set(folder "${PROJECT_BINARY_DIR}/include/${name}")
  cmake_path(GET path PARENT_PATH parent)
  file(MAKE_DIRECTORY "${folder}/${parent}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/${path}" "${folder}/${path}" SYMBOLIC)
  target_include_directories(${name} PUBLIC "${folder}")
  target_link_libraries(${name} PUBLIC ${ARGN})
  set_property(GLOBAL APPEND PROPERTY layers ${name})
endfunction()

add_layer(base fmt_headers Threads::Threads)
add_layer(pjrt base pjrt_headers ${CMAKE_DL_LIBS})
add_layer(hlo base)
add_layer(lower hlo)
add_layer(tape hlo pjrt)
add_layer(compile tape)
add_layer(buckets tape)
add_layer(runtime buckets compile)
add_layer(aten lower runtime torch_libraries)
add_layer(backends/cpu aten)
add_layer(backends/cuda runtime)
add_layer(backends/tpu runtime)
add_layer(backends backends_cpu backends_cuda backends_tpu)
add_layer(bindings backends Python::Module torch_python)

set_property(SOURCE src/compile/disk_cache.cpp PROPERTY COMPILE_DEFINITIONS LAZULI_VERSION="${LAZULI_VERSION}")

target_link_libraries(backends_cpu PRIVATE ffi_headers)
# The loops of the kernels and the collectives need these to be vectorised. None of them changes a result.
file(GLOB loops src/backends/cpu/kernels/*.cpp src/backends/cpu/collectives/combine.cpp)
set_property(SOURCE ${loops} PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> -fopenmp-simd -fno-math-errno)
# Each of these is for one set of instructions. Elsewhere than on x86 they are all the portable one.
set(streaming src/backends/cpu/streaming)
set(dense src/backends/cpu/dense)
set_property(SOURCE ${streaming}/avx2.cpp ${streaming}/avx512.cpp ${streaming}/avx512_pairs.cpp ${dense}/avx2.cpp
             ${dense}/avx512.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE ${streaming}/avx2.cpp ${dense}/avx2.cpp PROPERTY COMPILE_OPTIONS -march=x86-64-v3)
  set_property(SOURCE ${streaming}/avx512.cpp ${dense}/avx512.cpp PROPERTY COMPILE_OPTIONS -march=x86-64-v4)
  set_property(SOURCE ${streaming}/avx512_pairs.cpp PROPERTY COMPILE_OPTIONS -march=x86-64-v4 -mavx512bf16)
endif()

# At -O2, GCC otherwise vectorizes only the loops whose length it knows.
set_property(SOURCE ${dense}/avx2.cpp ${dense}/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS
  $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)

# Lowerings run once for each new shape, so they are built for size, which takes half the time.
target_compile_options(lower PRIVATE $<$<CONFIG:Release>:-Os>)
target_compile_options(bindings PRIVATE $<$<CONFIG:Release>:-Os>)

add_library(_XLAC MODULE)
get_property(layers GLOBAL PROPERTY layers)
target_link_libraries(_XLAC PRIVATE ${layers})
target_link_options(_XLAC PRIVATE -Wl,--as-needed)
# No run path: the package imports torch first, which loads its libraries.
set_target_properties(_XLAC PROPERTIES PREFIX "" SUFFIX ".${Python_SOABI}.so")

file(CONFIGURE OUTPUT _build_info.py CONTENT
     "VERSION = \"@LAZULI_VERSION@\"\nTORCH_VERSION = \"@TORCH_VERSION@\"\n" @ONLY)
install(TARGETS _XLAC LIBRARY DESTINATION torch_xla)
install(FILES "${PROJECT_BINARY_DIR}/_build_info.py" DESTINATION torch_xla)

if(LAZULI_CPP_TESTS)
  enable_testing()
  set(CMAKE_UNITY_BUILD OFF)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/plugins/strict EXCLUDE_FROM_ALL) # For clang-tidy. The tests build their own.
endif()

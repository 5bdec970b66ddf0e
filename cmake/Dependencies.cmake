# Everything comes from the Python environment that runs the build.
find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "Lazuli cannot be built, because ${Python_EXECUTABLE} has no headers: install python3-dev, or a wheel.")
endif()
find_package(Threads REQUIRED)

# -D<variable>=... takes the place of a package that is not installed.
function(python_value variable code)
  if(DEFINED ${variable})
    return()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.metadata as metadata; print(${code})"
    OUTPUT_VARIABLE value OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${value}" PARENT_SCOPE)
endfunction()

# The user's own, which an installer may have hidden from this Python, or else -DTORCH_DIR and -DTORCH_VERSION.
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/installed_torch.py" "${TORCH_DIR}"
                        "${TORCH_VERSION}"
                OUTPUT_VARIABLE torch ERROR_VARIABLE refusal RESULT_VARIABLE has_failed)
if(has_failed)
  message(FATAL_ERROR "${refusal}")
endif()
string(JSON TORCH_VERSION GET "${torch}" version)
string(JSON TORCH_DIR GET "${torch}" folder)
string(JSON TORCH_INCLUDE_DIR GET "${torch}" headers)
string(JSON LAZULI_VERSION GET "${torch}" lazuli)
message(STATUS "Building against torch ${TORCH_VERSION} in ${TORCH_DIR}")

python_value(CPU_PLUGIN "next((package.locate_file('xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so') \
                               for package in metadata.distributions(name='xla-cpu-pjrt')), '')")

# PJRT's header comes with the CPU plugin and with no other, so a machine that has only a GPU's gets ours.
if(CPU_PLUGIN AND NOT DEFINED PJRT_INCLUDE_DIR)
  cmake_path(REPLACE_FILENAME CPU_PLUGIN include OUTPUT_VARIABLE PJRT_INCLUDE_DIR)
elseif(NOT DEFINED PJRT_INCLUDE_DIR)
  set(PJRT_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/pjrt_abi")
endif()

# Copies headers into the build tree, in a folder that shows nothing else.
function(add_header_folder target source name)
  set(folder "${PROJECT_BINARY_DIR}/include/${target}")
  file(COPY "${source}/" DESTINATION "${folder}/${name}")
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE "${folder}")
endfunction()

# PyTorch's copy of fmt, so that one version is in play; the lower layers must not see the rest of PyTorch.
add_header_folder(fmt_headers "${TORCH_INCLUDE_DIR}/fmt" fmt)

# jaxlib is needed for these headers alone. Those of 0.8.1 to 0.11.2 serve.
python_value(FFI_INCLUDE_DIR "metadata.distribution('jaxlib').locate_file('jaxlib/include')")
add_library(ffi_headers INTERFACE)
target_include_directories(ffi_headers SYSTEM INTERFACE "${FFI_INCLUDE_DIR}")

add_library(pjrt_headers INTERFACE)
target_include_directories(pjrt_headers SYSTEM INTERFACE "${PJRT_INCLUDE_DIR}")

# Not find_package(Torch): with a CUDA build of PyTorch that demands a CUDA toolkit, which we do not need.
add_library(torch_libraries INTERFACE)
target_include_directories(torch_libraries SYSTEM INTERFACE "${TORCH_INCLUDE_DIR}"
                                                            "${TORCH_INCLUDE_DIR}/torch/csrc/api/include")
target_link_directories(torch_libraries INTERFACE "${TORCH_DIR}/lib")
target_link_libraries(torch_libraries INTERFACE c10 torch_cpu)

# Everything comes from the Python environment that runs the build.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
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

python_value(TORCH_VERSION "metadata.version('torch')")
python_value(TORCH_DIR "metadata.distribution('torch').locate_file('torch')")
python_value(PJRT_INCLUDE_DIR
             "metadata.distribution('xla-cpu-pjrt').locate_file('xla_plugins/xla_cpu_pjrt/include')")

# Copies headers into the build tree, in a folder that shows nothing else.
function(add_header_folder target source name)
  set(folder "${PROJECT_BINARY_DIR}/include/${target}")
  file(COPY "${source}/" DESTINATION "${folder}/${name}")
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE "${folder}")
endfunction()

# PyTorch's copy of fmt, so that one version is in play; the lower layers must not see the rest of PyTorch.
add_header_folder(fmt_headers "${TORCH_DIR}/include/fmt" fmt)

# jaxlib is needed for these headers alone. Later releases have a version of them that the plugin refuses.
python_value(FFI_INCLUDE_DIR "metadata.distribution('jaxlib').locate_file('jaxlib/include')")
add_library(ffi_headers INTERFACE)
target_include_directories(ffi_headers SYSTEM INTERFACE "${FFI_INCLUDE_DIR}")

add_library(pjrt_headers INTERFACE)
target_include_directories(pjrt_headers SYSTEM INTERFACE "${PJRT_INCLUDE_DIR}")

# Not find_package(Torch): with a CUDA build of PyTorch that demands a CUDA toolkit, which we do not need.
add_library(torch_libraries INTERFACE)
target_include_directories(torch_libraries SYSTEM INTERFACE "${TORCH_DIR}/include"
                                                            "${TORCH_DIR}/include/torch/csrc/api/include")
target_link_directories(torch_libraries INTERFACE "${TORCH_DIR}/lib")
target_link_libraries(torch_libraries INTERFACE c10 torch_cpu)

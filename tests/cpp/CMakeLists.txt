# Not REQUIRED: the option stays in the build folder, and must not break the extension's build.
find_package(GTest)
if(NOT GTest_FOUND)
  add_custom_target(cpp_tests COMMAND echo "The C++ tests need GoogleTest: install libgtest-dev" COMMAND false)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS "*.cpp")
# The rest of the CPU's back end needs PyTorch.
add_executable(cpp_tests ${sources} ../../src/backends/cpu/block_cache.cpp ../../src/backends/cpu/imports.cpp)
target_include_directories(cpp_tests PRIVATE "${PROJECT_BINARY_DIR}/include/backends_cpu")
target_link_libraries(cpp_tests PRIVATE base pjrt hlo tape buckets compile runtime GTest::gtest_main)
target_compile_definitions(cpp_tests PRIVATE LAZULI_CPU_PLUGIN="${CPU_PLUGIN}")
# They run for a second, so building them quickly matters more.
target_compile_options(cpp_tests PRIVATE -O0)

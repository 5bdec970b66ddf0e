find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS "*.cpp")
add_executable(cpp_tests ${sources})
target_link_libraries(cpp_tests PRIVATE base pjrt hlo graph GTest::gtest_main)
target_compile_definitions(cpp_tests PRIVATE LAZULI_CPU_PLUGIN="${PJRT_INCLUDE_DIR}/../xla_cpu_pjrt.so")
# They run for a second, so building them quickly matters more.
target_compile_options(cpp_tests PRIVATE -O0)

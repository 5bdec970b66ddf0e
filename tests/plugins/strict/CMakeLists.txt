# A project of its own, without PyTorch, so that a test can build it in seconds. See tests/stand_in.py.
cmake_minimum_required(VERSION 3.25)
project(strict_plugin LANGUAGES CXX)

# CPU_PLUGIN is the path of xla_cpu_pjrt.so.
cmake_path(REPLACE_FILENAME CPU_PLUGIN include OUTPUT_VARIABLE headers)

add_library(strict_plugin MODULE buffers.cpp errors.cpp events.cpp memory_kinds.cpp plugin.cpp profiler.cpp
                                 programs.cpp tpu_types.cpp)
target_include_directories(strict_plugin SYSTEM PRIVATE "${headers}")
target_compile_definitions(strict_plugin PRIVATE CPU_PLUGIN="${CPU_PLUGIN}")
target_compile_options(strict_plugin PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(strict_plugin PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(strict_plugin PROPERTIES PREFIX "" CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden
                                               VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ${PROJECT_IS_TOP_LEVEL})

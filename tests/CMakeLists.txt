find_package(doctest REQUIRED)

add_library(test_helpers STATIC support/helpers.cpp)
target_link_libraries(test_helpers PUBLIC hotrow_runtime)

option(HOTROW_FUZZ "Link the fuzz targets with libFuzzer; the fuzz preset has the flags that go with it" OFF)
add_subdirectory(fuzz)

add_library(test_support OBJECT support/main.cpp)
target_link_libraries(test_support PUBLIC doctest::doctest test_helpers)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

file(GLOB model_support CONFIGURE_DEPENDS support/*_model.cpp)
add_library(tiny_model STATIC ${model_support} support/split_checks.cpp)
target_link_libraries(tiny_model PUBLIC test_helpers hotrow_scheduler)

add_library(allocation_counter OBJECT support/allocations.cpp)
target_include_directories(allocation_counter PRIVATE ${PROJECT_SOURCE_DIR})

add_custom_target(doctests)

# The tests in tests/NAME/ exercise the folder NAME/. Further arguments are libraries that they need.
function(hotrow_tests name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE test_support ${ARGN} hotrow_${name})
  add_dependencies(doctests ${name}_tests)
  add_test(NAME ${name} COMMAND ${name}_tests)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200)
endfunction()

hotrow_tests(runtime tiny_model)
hotrow_tests(predictor)
hotrow_tests(cpu tiny_model allocation_counter)
add_executable(thread_tests EXCLUDE_FROM_ALL cpu/team_test.cpp cpu/attention_test.cpp cpu/device_test.cpp)
target_link_libraries(thread_tests PRIVATE hotrow_cpu_tsan test_support tiny_model allocation_counter)
hotrow_tests(scheduler tiny_model allocation_counter)
hotrow_tests(gpu)
add_subdirectory(standin)
hotrow_use_standin(gpu)

# The scheduler's tests that need a driver are a program of their own, so that they can also run on a real one.
add_library(hotrow_split ALIAS hotrow_scheduler)
hotrow_tests(split tiny_model allocation_counter)
hotrow_use_standin(split)

file(GLOB tools CONFIGURE_DEPENDS tools/*.cpp)
foreach(source IN LISTS tools)
  cmake_path(GET source STEM tool)
  add_executable(${tool} ${source})
  target_link_libraries(${tool} PRIVATE tiny_model)
endforeach()

# What scripts/gpu-check measures with.
file(GLOB check_sources CONFIGURE_DEPENDS gpu_check/*.cpp)
add_executable(gpu_check ${check_sources})
target_link_libraries(gpu_check PRIVATE tiny_model)

set(HOTROW_TEST_PYTHON "" CACHE STRING "A Python that has tests/requirements.txt, for the end-to-end tests")
if(HOTROW_TEST_PYTHON)
  add_test(NAME e2e COMMAND ${HOTROW_TEST_PYTHON} -m pytest WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(e2e PROPERTIES ENVIRONMENT HOTROW_BINARY=$<TARGET_FILE:hotrow> RUN_SERIAL ON TIMEOUT 3600)
else()
  message(STATUS "The end-to-end tests are off; scripts/test turns them on")
endif()

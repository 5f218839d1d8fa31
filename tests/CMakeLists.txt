find_package(doctest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support OBJECT ${support_sources})
target_link_libraries(test_support PUBLIC doctest::doctest hotrow_runtime)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# The tests in tests/NAME/ exercise the folder NAME/.
function(hotrow_tests name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE test_support hotrow_${name})
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

hotrow_tests(runtime)
hotrow_tests(gpu)
add_subdirectory(standin)
hotrow_use_standin(gpu)

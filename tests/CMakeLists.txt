find_package(doctest REQUIRED)

add_library(test_support OBJECT support/helpers.cpp support/main.cpp)
target_link_libraries(test_support PUBLIC doctest::doctest hotrow_runtime)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

add_library(tiny_model STATIC support/tiny_model.cpp)
target_link_libraries(tiny_model PUBLIC hotrow_scheduler)

# The tests in tests/NAME/ exercise the folder NAME/. Further arguments are libraries that they need.
function(hotrow_tests name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE test_support ${ARGN} hotrow_${name})
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

hotrow_tests(runtime tiny_model)
hotrow_tests(gpu)
add_subdirectory(standin)
hotrow_use_standin(gpu)

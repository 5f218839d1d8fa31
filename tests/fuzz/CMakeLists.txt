if(HOTROW_FUZZ)
  get_target_property(sources hotrow_runtime SOURCES)
  list(FILTER sources EXCLUDE REGEX "/runtime/hub/[^/]+$") # no target needs it, and instrumented code compiles slowly
  list(APPEND sources ${api_sources})
  add_executable(fuzzer fuzzer.cpp targets.cpp chat_targets.cpp ../support/helpers.cpp ${sources})
  get_target_property(libraries hotrow_runtime LINK_LIBRARIES)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -Wno-pass-failed) # "omp simd" under sanitizers
  target_include_directories(fuzzer PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(fuzzer PRIVATE HOTROW_VERSION="${PROJECT_VERSION}")
  target_link_libraries(fuzzer PRIVATE ${libraries} -fsanitize=fuzzer)
else()
  add_executable(fuzz_smoke smoke.cpp fuzzer.cpp targets.cpp chat_targets.cpp)
  target_link_libraries(fuzz_smoke PRIVATE hotrow_api test_helpers)
endif()

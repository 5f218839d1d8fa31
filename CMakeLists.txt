cmake_minimum_required(VERSION 3.22)
project(hotrow VERSION 0.1.0 LANGUAGES CXX)

option(HOTROW_TESTS "Build the tests" ON)
option(HOTROW_WERROR "Treat compiler warnings as errors" OFF)
option(HOTROW_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${HOTROW_WERROR}>:-Werror>)
if(HOTROW_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(RuntimeLibraries REQUIRED IMPORTED_TARGET libcurl libcrypto libpcre2-8 libutf8proc libxxhash)

# One library for each folder. Linking only downwards keeps includes pointing down (docs/architecture.md).
function(hotrow_folder name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(hotrow_${name} STATIC ${sources})
  target_include_directories(hotrow_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(hotrow_${name} PUBLIC ${ARGN})
endfunction()

hotrow_folder(runtime fmt::fmt nlohmann_json::nlohmann_json PkgConfig::RuntimeLibraries)
target_compile_definitions(hotrow_runtime PUBLIC HOTROW_VERSION="${PROJECT_VERSION}")

if(HOTROW_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

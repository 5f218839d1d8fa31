find_package(Boost REQUIRED COMPONENTS context)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(standin SHARED ${sources})
set_target_properties(standin PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/shared_memory.ld)
target_include_directories(standin PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
target_link_libraries(standin PRIVATE Boost::context)
# AddressSanitizer cannot follow the fibers, and kernels are too slow without optimisation.
target_compile_options(standin PRIVATE -O2 -fno-sanitize=all)
target_link_options(standin PRIVATE
  -fno-sanitize=all LINKER:--no-undefined LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/shared_memory.ld)

set(kernel_options -fsanitize=alignment -fno-sanitize-recover=alignment -fno-strict-aliasing -fno-math-errno
  -fopenmp-simd -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  list(APPEND kernel_options -msse4.1)
endif()
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "${kernel_options}")

add_library(standin_blas SHARED blas/library.cpp ${PROJECT_SOURCE_DIR}/runtime/weights/scalar.cpp)
set_target_properties(standin_blas PROPERTIES
  OUTPUT_NAME cublasLt
  SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin
  CXX_VISIBILITY_PRESET hidden)
target_include_directories(standin_blas PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(standin_blas PRIVATE -O2 -fopenmp-simd -fno-sanitize=all)
target_link_options(standin_blas PRIVATE -fno-sanitize=all)
add_dependencies(standin standin_blas)

# Makes the CTest test `name` load the stand-in as its driver.
function(hotrow_use_standin name)
  set_property(TEST ${name} APPEND PROPERTY
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/standin)
  if(TARGET ${name}_tests)
    add_dependencies(${name}_tests standin)
  endif()
endfunction()

# Where tests/gpu/abi_test.cpp finds cuda.h.
if(HOTROW_NVCC)
  file(REAL_PATH ${HOTROW_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(HOTROW_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include ${nvcc_folder}/../targets/x86_64-linux/include)
  if(HOTROW_CUDA_INCLUDE)
    target_include_directories(gpu_tests SYSTEM PRIVATE ${HOTROW_CUDA_INCLUDE})
  endif()
endif()

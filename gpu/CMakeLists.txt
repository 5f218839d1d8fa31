set(HOTROW_CUDA_ARCHITECTURES "61;75;80;86;89;90;120" CACHE STRING "GPU generations to compile for, if nvcc knows them")
find_program(HOTROW_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda /opt/cuda PATH_SUFFIXES bin
  DOC "The CUDA compiler, or OFF for a build without GPU code")

# All kernels form one translation unit, which nvcc and the stand-in driver both compile.
file(GLOB kernel_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} kernels/*.cu)
list(TRANSFORM kernel_sources REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" kernel_includes ${kernel_sources})
configure_file(module.cu.in module.cu @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(hotrow_gpu STATIC ${sources})
target_link_libraries(hotrow_gpu PUBLIC hotrow_predictor ${CMAKE_DL_LIBS})

if(NOT HOTROW_NVCC)
  message(STATUS "No nvcc: this build has no GPU code")
  return()
endif()

execute_process(COMMAND ${HOTROW_NVCC} --version OUTPUT_VARIABLE nvcc_version)
if(NOT nvcc_version MATCHES "release ([0-9]+)\\.([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "${HOTROW_NVCC} is not nvcc 12 or later, so this build has no GPU code. Set HOTROW_NVCC to one that is.")
  return()
endif()
math(EXPR toolkit_version "${CMAKE_MATCH_1} * 1000 + ${CMAKE_MATCH_2} * 10")

execute_process(COMMAND ${HOTROW_NVCC} --list-gpu-code OUTPUT_VARIABLE known_architectures)
set(nvcc_flags -std=c++20 -O3 --threads 2 -Wno-deprecated-gpu-targets)
set(wanted ${HOTROW_CUDA_ARCHITECTURES})
list(SORT wanted COMPARE NATURAL)
foreach(sm IN LISTS wanted)
  if(known_architectures MATCHES "sm_${sm}\n")
    list(APPEND targets sm_${sm})
    list(APPEND nvcc_flags -gencode arch=compute_${sm},code=sm_${sm})
    # PTX runs only on its own generation and later ones, so PTX for sm_120 would leave out sm_100.
    if(sm LESS 100 OR NOT ptx)
      set(ptx compute_${sm})
    endif()
  endif()
endforeach()
if(NOT targets)
  message(FATAL_ERROR "${HOTROW_NVCC} knows none of ${wanted}. Change HOTROW_CUDA_ARCHITECTURES or HOTROW_NVCC.")
endif()
list(APPEND nvcc_flags -gencode arch=${ptx},code=${ptx})
string(JOIN " " targets ${targets} ${ptx})
message(STATUS "GPU code: ${targets}")

# Drivers before 550 cannot read the default compression of newer toolkits.
execute_process(COMMAND ${HOTROW_NVCC} --help OUTPUT_VARIABLE nvcc_help)
if(nvcc_help MATCHES "--compress-mode")
  list(APPEND nvcc_flags --compress-mode none)
endif()
if(HOTROW_WERROR)
  list(APPEND nvcc_flags --Werror all-warnings)
endif()

set(module ${CMAKE_CURRENT_BINARY_DIR}/module)
add_custom_command(OUTPUT ${module}.fatbin
  COMMAND ${HOTROW_NVCC} --fatbin ${nvcc_flags} -I${PROJECT_SOURCE_DIR} -MD -MF ${module}.d
    -o ${module}.fatbin ${module}.cu
  DEPENDS ${module}.cu
  DEPFILE ${module}.d
  COMMENT "Compiling the kernels for ${targets}"
  VERBATIM)
target_sources(hotrow_gpu PRIVATE ${module}.fatbin)
set_source_files_properties(driver/device_code.cpp PROPERTIES
  OBJECT_DEPENDS ${module}.fatbin
  COMPILE_DEFINITIONS
    "HOTROW_FATBIN=\"${module}.fatbin\";HOTROW_GPU_TARGETS=\"${targets}\";HOTROW_TOOLKIT=${toolkit_version}")

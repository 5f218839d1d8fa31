/* The shim makes __shared__ variables static. Gathering the kernels' statics lets the executor poison them. */
SECTIONS {
  .standin_shared (NOLOAD) : ALIGN(256) {
    PROVIDE_HIDDEN(standin_shared_begin = .);
    *kernels.cpp.o(.bss .bss.*)
    . = ALIGN(256);
    PROVIDE_HIDDEN(standin_shared_end = .);
  }
} INSERT AFTER .bss;

/* For both boards. The command line defines flash_start and ram_start. */
ENTRY(reset)
SECTIONS {
  .text flash_start : {
    KEEP(*(.vectors)) *(.text .text.*) *(.placed) *(.rodata .rodata.* .srodata .srodata.*)
  }
  .ARM.extab : { *(.ARM.extab .ARM.extab.*) }
  .ARM.exidx : { __exidx_start = .; *(.ARM.exidx .ARM.exidx.*) __exidx_end = .; }
  .eh_frame : { frames = .; KEEP(*(.eh_frame)) LONG(0) }
  .gcc_except_table : { *(.gcc_except_table .gcc_except_table.*) }
  .init_array : { *(.init_array*) *(.fini_array*) }
  data_image = ALIGN(16);
  .data ram_start : AT(data_image) {
    data = .; *(.data .data.* .sdata .sdata.* .got .got.*) . = ALIGN(16); data_end = .;
  }
  .bss (NOLOAD) : { bss = .; *(.sbss .sbss.* .bss .bss.* COMMON) . = ALIGN(16); end = .; }
  __heap_start = end + 256;
  __heap_end = ram_start + 896K;
  stack_bottom = __heap_end;
  stack_top = ram_start + 1M;
}

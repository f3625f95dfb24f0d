/* Qemu's virt board has only RAM. Its first part stands for flash. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x80000000, LENGTH = 256K
  RAM (rw) : ORIGIN = 0x80100000, LENGTH = 1M
}
ENTRY(reset)
SECTIONS {
  .text : { KEEP(*(.reset)) *(.text .text.*) *(.rodata .rodata.* .srodata .srodata.*) } > FLASH
  .data : { data = .; *(.data .data.* .sdata .sdata.*) data_end = .; } > RAM AT > FLASH
  data_image = LOADADDR(.data);
  .tbss : { bss = .; thread_data = .; *(.tbss .tbss.*) } > RAM
  .bss : { . += SIZEOF(.tbss) + 8; *(.sbss .sbss.* .bss .bss.* COMMON) . = ALIGN(8); } > RAM
  __heap_start = ADDR(.bss) + SIZEOF(.bss);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
  __heap_end = stack_top - 64K;
}

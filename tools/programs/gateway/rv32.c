// Starts an RV32 core on qemu's virt board, and ends the emulation with main's status.
#include <stdint.h>

extern char data[], data_end[], data_image[], bss[], __heap_start[];
int main(void);

__attribute__((used, noreturn)) void _exit(int status) {
  *(volatile uint32_t *)0x100000 = status ? status << 16 | 0x3333 : 0x5555;
  for (;;) continue;
}

__attribute__((used)) void start(void) {
  for (char *from = data_image, *to = data; to != data_end;) *to++ = *from++;
  for (char *to = bss; to != __heap_start;) *to++ = 0;
  _exit(main());
}

__attribute__((naked, used, section(".reset"))) void reset(void) {
  __asm__("la sp, stack_top; la tp, thread_data; j start");
}

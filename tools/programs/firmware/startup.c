// Starts a Cortex-M4F, and ends the emulation with main's status through semihosting.
#include <stdint.h>

extern char data[], data_end[], data_image[], bss[], end[], stack_top[];
extern void (*constructors[])(void), (*constructors_end[])(void);
int main(void);

void *__dso_handle;

__attribute__((used, noreturn)) void _exit(int status) {
  uint32_t report[2] = {0x20026, status};  // "The application has exited", and how.
  register uint32_t call __asm__("r0") = 0x20;
  register uint32_t *argument __asm__("r1") = report;
  __asm__ volatile("bkpt 0xab" : : "r"(call), "r"(argument) : "memory");
  __builtin_unreachable();
}

__attribute__((noinline)) static void start(void) {
  for (char *from = data_image, *to = data; to != data_end;) *to++ = *from++;
  for (char *to = bss; to != end;) *to++ = 0;
  for (void (**each)(void) = constructors; each != constructors_end; ++each) (*each)();
  _exit(main());
}

void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;  // Turns the floating-point unit on.
  __asm__ volatile("dsb; isb" : : : "memory");
  start();
}

static void fault(void) { _exit(99); }

__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault};

// Starts a program on qemu's mps2-an386 or RISC-V virt board, and prints how deep its stack got.
#include "board.h"

#include <unwind.h>

#define WORD(address) (*(volatile unsigned *)(address))
#define UNTOUCHED 0x5a5aa5a5

extern unsigned data[], data_end[], data_image[], bss[], end[], stack_bottom[], stack_top[];
int main(void);
void *__dso_handle;
static void (*volatile on_tick)(void);
static void start(void);

#ifdef __riscv
#define TIMER_COMPARE 0x2004000
#define TIME 0x200bff8

static void put(const char *text) {
  while (*text) *(volatile char *)0x10000000 = *text++;
}

void finish(int status) {
  WORD(0x100000) = status ? status << 16 | 0x3333 : 0x5555;
  for (;;) continue;
}

static void wind_timer(void) {
  WORD(TIMER_COMPARE) = WORD(TIME) + 7;
  WORD(TIMER_COMPARE + 4) = 0;
}

// The numbers are those of mcause, mtvec, mie and mstatus. `.insn` needs no extension.
#define SET_BITS(number, bits) __asm__ volatile(".insn i 0x73, 2, x0, %0, " #number : : "r"(bits))

__attribute__((interrupt, aligned(4))) static void trap(void) {
  int cause;
  __asm__ volatile(".insn i 0x73, 2, %0, x0, 0x342" : "=r"(cause));
  if (cause >= 0) finish(99);
  on_tick();
  wind_timer();
}

void start_timer(void (*tick)(void)) {
  on_tick = tick;
  wind_timer();
  SET_BITS(0x304, 0x80);
  SET_BITS(0x300, 8);
}

void stop_timer(void) { __asm__ volatile(".insn i 0x73, 3, x0, %0, 0x300" : : "r"(8) : "memory"); }

#ifdef UNWINDS
extern char frames[];
void __register_frame_info(const void *, void *);
_Unwind_Reason_Code __gcc_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                         struct _Unwind_Exception *, struct _Unwind_Context *);

// C's personality routine is enough for destructors.
__attribute__((used)) _Unwind_Reason_Code __gxx_personality_v0(
    int version, _Unwind_Action action, _Unwind_Exception_Class class,
    struct _Unwind_Exception *exception, struct _Unwind_Context *context) {
  return __gcc_personality_v0(version, action, class, exception, context);
}

static _Unwind_Reason_Code stop(int version, _Unwind_Action action, _Unwind_Exception_Class class,
                                struct _Unwind_Exception *exception,
                                struct _Unwind_Context *context, void *buffer) {
  if (action & _UA_END_OF_STACK) finish(98);
  if (_Unwind_GetCFA(context) > (unsigned)buffer) longjmp(*(jmp_buf *)buffer, 1);
  return _URC_NO_REASON;
}

void unwind_to(jmp_buf *buffer) {
  static struct _Unwind_Exception exception;
  _Unwind_ForcedUnwind(&exception, stop, buffer);
  finish(97);
}
#endif

__attribute__((used)) void prepare(void) {
  SET_BITS(0x305, trap);
  SET_BITS(0x300, 0x2000);  // Turns the floating-point unit on.
  start();
}

__attribute__((naked, used, section(".vectors"))) void reset(void) {
  __asm__("la sp, stack_top; la tp, end; j prepare");
}
#else
#define SYSTICK 0xe000e010

static void semihost(unsigned number, const void *value) {
  register unsigned call __asm__("r0") = number;
  register const void *argument __asm__("r1") = value;
  __asm__ volatile("bkpt 0xab" : "+r"(call) : "r"(argument) : "memory");
}

static void put(const char *text) { semihost(4, text); }

void finish(int status) {
  unsigned report[2] = {0x20026, status};
  for (;;) semihost(0x20, report);
}

static void fault(void) { finish(99); }

static void systick(void) {
  WORD(SYSTICK) = 0;
  on_tick();
  WORD(SYSTICK + 8) = 0;
  WORD(SYSTICK) = 7;
}

void start_timer(void (*tick)(void)) {
  on_tick = tick;
  WORD(SYSTICK + 4) = 17;
  WORD(SYSTICK) = 7;
}

void stop_timer(void) { __asm__ volatile("cpsid i" : : : "memory"); }

void reset(void) {
  WORD(0xe000ed88) |= 0xf << 20;  // Turns the floating-point unit on.
  __asm__ volatile("dsb; isb" : : : "memory");
  start();
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault, [15] = systick};
#endif

void print(unsigned value) {
  char text[10] = {[8] = '\n'};
  for (int i = 0; i < 8; ++i) text[i] = "0123456789abcdef"[value >> (28 - 4 * i) & 15];
  put(text);
}

// Stands in for `printf` in csmith's programs, which print one number.
int print_checksum(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print(va_arg(arguments, unsigned));
  va_end(arguments);
  return 0;
}

__attribute__((noinline)) static void start(void) {
  volatile unsigned *to = data;
  for (unsigned *from = data_image; to != data_end;) *to++ = *from++;
  for (to = bss; to != end;) *to++ = 0;
  for (to = stack_bottom; to != stack_top - 64;) *to++ = UNTOUCHED;
#if defined __riscv && defined UNWINDS
  static void *object[8];
  __register_frame_info(frames, object);
#endif
  int status = main();
  // Where an interrupt strikes, and so how deep it goes, depends on the instructions before it.
  for (to = stack_bottom; !on_tick && *to == UNTOUCHED;) ++to;
  print(on_tick ? 0 : (stack_top - to) * sizeof *to);
  finish(status);
}

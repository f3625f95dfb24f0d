// What a generated program needs on the emulated boards, beside the benchmarks' start-up code.
#include <stdarg.h>
#include <stddef.h>

// Prints its second argument in hexadecimal, which is all that these programs ask of it.
int printf(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  unsigned value = va_arg(arguments, unsigned);
  va_end(arguments);
  char text[10];
  for (int i = 0; i < 8; ++i) text[i] = "0123456789abcdef"[value >> (28 - 4 * i) & 15];
  text[8] = '\n';
  text[9] = 0;
#ifdef __riscv
  for (char *each = text; *each; ++each) *(volatile char *)0x10000000 = *each;
#else
  register unsigned call __asm__("r0") = 4;  // Semihosting's call for writing a string.
  register char *argument __asm__("r1") = text;
  __asm__ volatile("bkpt 0xab" : "+r"(call) : "r"(argument) : "memory");
#endif
  return 9;
}

__attribute__((used)) void *memcpy(void *to, const void *from, size_t size) {
  for (size_t i = 0; i < size; ++i) ((volatile char *)to)[i] = ((const char *)from)[i];
  return to;
}

// The struct invites clang to call memset. GCC would do so without any policy.
__attribute__((used)) void *memset(void *to, int value, size_t size) {
  char *at = to;
#ifdef __clang__
  struct block { int words[4]; };
  for (; !value && size >= 16 && !((size_t)at & 3); size -= 16, at += 16)
    *(struct block *)at = (struct block){0};
#endif
  while (size--) *(volatile char *)at++ = value;
  return to;
}

#ifdef __clang__
#define ALIGNED(n)                                                                         \
  __attribute__((used)) void __aeabi_memcpy##n(void *to, const void *from, size_t size) {  \
    memcpy(to, from, size);                                                                \
  }                                                                                        \
  __attribute__((used)) void __aeabi_memset##n(void *to, size_t size, int value) {         \
    memset(to, value, size);                                                               \
  }                                                                                        \
  __attribute__((used)) void __aeabi_memclr##n(void *to, size_t size) { memset(to, 0, size); }
ALIGNED()
ALIGNED(4)
ALIGNED(8)
#endif

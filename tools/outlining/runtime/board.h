// What the test programs get from the emulated board. It is valid as C and as C++.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
// Their inline assembly would keep the outliner from any function that they were inlined into.
__attribute__((noinline)) void print(unsigned value);
__attribute__((noinline, noreturn)) void finish(int status);
// Calls `tick` from an interrupt, again and again.
__attribute__((noinline)) void start_timer(void (*tick)(void));
__attribute__((noinline)) void stop_timer(void);
// Runs the destructors of all frames below the one that holds `buffer`, and then jumps there.
__attribute__((noreturn)) void unwind_to(jmp_buf *buffer);
#ifdef __cplusplus
}
#endif

struct state {
  unsigned words[8], trace, fuel, may_throw;
  unsigned char bytes[16];
  short halves[4];
  unsigned long long wide;
  float single;
  double precise;
  jmp_buf *catcher;
};

#define JUMP_BACK(...) {                                          \
    jmp_buf buffer, *outer = s->catcher;                          \
    s->catcher = &buffer;                                         \
    if (!setjmp(buffer)) { __VA_ARGS__ } else { s->trace += 77; } \
    s->catcher = outer;                                           \
  }

#if !defined __cplusplus
#define GUARD(name, n)
#define THROW(value) longjmp(*s->catcher, 1)
#define TRY(...) JUMP_BACK(__VA_ARGS__)
#else
struct Guard {
  state *s;
  unsigned n;
  ~Guard() { s->trace = s->trace * 31 + n; }
};
#define GUARD(name, n) Guard name{s, n};
#ifdef __riscv  // There is libgcc's unwinder, but no C++ library.
#define THROW(value) unwind_to(s->catcher)
#define TRY(...) JUMP_BACK(__VA_ARGS__)
#else
#define THROW(value) throw (unsigned)(value)
#define TRY(...) try { __VA_ARGS__ } catch (unsigned value) { s->trace += value; }
#endif
#endif

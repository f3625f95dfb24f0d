// What the test programs get from the emulated board. It is valid as C and as C++.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
void print(unsigned value);
__attribute__((noreturn)) void finish(int status);
// Calls `tick` from an interrupt, again and again.
void start_timer(void (*tick)(void));
void stop_timer(void);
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

#define JUMP_BACK(statement) {                                           \
    jmp_buf buffer, *outer = s->catcher;                                 \
    s->catcher = &buffer;                                                \
    if (!setjmp(buffer)) { statement } else { s->trace += 77; }          \
    s->catcher = outer;                                                  \
  }

#if !defined __cplusplus
#define GUARD(name, n)
#define THROW(value) longjmp(*s->catcher, 1)
#define TRY(statement) JUMP_BACK(statement)
#else
struct Guard {
  state *s;
  unsigned n;
  ~Guard() { s->trace = s->trace * 31 + n; }
};
#define GUARD(name, n) Guard name{s, n};
#ifdef __riscv  // There is libgcc's unwinder, but no C++ library.
#define THROW(value) unwind_to(s->catcher)
#define TRY(statement) JUMP_BACK(statement)
#else
#define THROW(value) throw (unsigned)(value)
#define TRY(statement) try { statement } catch (unsigned value) { s->trace += value; }
#endif
#endif

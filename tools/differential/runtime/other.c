// The second file of each generated program.
volatile unsigned noise = 3;

__attribute__((noinline)) unsigned fill(volatile char *text, unsigned size, unsigned x) {
  text[x % size] = x;
  return text[x % size] + size;
}

// These take the place of a weak function, and of one in a shared library.
unsigned overridden(unsigned x) { return x * noise + 4000; }
unsigned hook(unsigned x) { return x * noise + 5000; }

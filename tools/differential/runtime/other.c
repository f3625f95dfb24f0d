// The second file of each generated program.
volatile unsigned noise = 3;

__attribute__((noinline)) unsigned fill(volatile char *text, unsigned size, unsigned x) {
  text[x % size] = x;
  return text[x % size] + size;
}

// These take the place of a weak function, and of one in a shared library.
unsigned overridden(unsigned x) { return x * noise + 4000; }
unsigned hook(unsigned x) { return x * noise + 5000; }

__attribute__((noinline)) void make_key(unsigned *key, unsigned words) {
  for (unsigned i = 0; i < words; ++i) ((volatile unsigned *)key)[i] = 0x5ec2e700 + i;
}

// Looks for three words of a key among what earlier calls have left below its caller's frame.
__attribute__((noinline)) unsigned leak(void) {
  volatile unsigned left[128];
  unsigned found = 0;
  __asm__ volatile("" : : "r"(left) : "memory");
  for (unsigned i = 0; i < 126; ++i) {
    unsigned word = left[i];
    if (word >> 8 == 0x5ec2e7 && left[i + 1] == word + 1 && left[i + 2] == word + 2) found = 1;
    left[i] = 0;
  }
  return found ? 0xbad0bad0 : 0;
}

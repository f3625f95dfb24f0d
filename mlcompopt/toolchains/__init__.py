"""All that knows a compiler, a linker, ELF or an advisor, and the policy that steers them."""

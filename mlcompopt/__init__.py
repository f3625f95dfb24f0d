"""Train LLVM's ML inliner for smaller binaries, with a stock clang."""

"""A trainer and tuner for the optimisation decisions of stock GCC and clang."""

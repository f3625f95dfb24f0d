"""Scores snapshots on held-out code beside any training loop, and says whether a gain is real."""

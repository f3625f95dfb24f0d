"""Imitation: the inliner's network, fitted to the best answers that anything has found."""

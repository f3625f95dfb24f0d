"""The loop, validation beside it, and the folder in which a run keeps its results."""

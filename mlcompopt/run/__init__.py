"""The loop, and the folder in which a run keeps its results and its reports."""

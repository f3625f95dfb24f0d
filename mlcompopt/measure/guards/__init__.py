"""The guards that compare a candidate with the user's own binary, and keep it from winning."""

"""State on every target: a compiled model takes and gives it as arrays, and a session keeps it between calls."""

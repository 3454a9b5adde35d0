"""Records which operators a program runs, on which shapes and for how long. What they should
cost is worked out elsewhere."""

"""Getting into a Python as it starts, and acting as numpy or torch loads."""

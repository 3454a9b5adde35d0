"""Questions that the doctor asks of a Python, each in a new process."""

"""The CPUs, the memory and their limits, on each operating system."""

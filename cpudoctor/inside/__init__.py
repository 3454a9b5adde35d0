"""What runs in the examined Python: `core`, the standard library and torch only. Python 3.8."""

"""Turns a module's call into a straight line of operators, if that is provably all it does.

The module's code runs once in a sandbox, on stand-ins for its arguments, its attributes and its
globals. They note what is read and computed, and refuse everything else, so capturing has no side
effect, and code with one is not captured. Every later call checks that all reads give the same.
"""

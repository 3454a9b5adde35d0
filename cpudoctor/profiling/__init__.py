"""`profile`: from a program's recorded operators to its roofline.

The package has this name because `cpudoctor.profile` is a function.
"""

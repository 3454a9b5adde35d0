"""From a program's recorded operators to its roofline. Pure."""

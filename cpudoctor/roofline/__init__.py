"""`roofline`: the costs of operators, and the ceilings of this machine."""

"""`emit-env`: the plan as a script."""

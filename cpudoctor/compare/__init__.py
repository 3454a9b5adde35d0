"""`compare` and `check --all-ranks`: what sets many reports apart."""

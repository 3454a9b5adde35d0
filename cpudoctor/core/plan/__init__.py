"""The plan: working it out, and putting it into effect."""

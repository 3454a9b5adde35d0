"""Second copies of weights, and the boosts that use them."""

"""The one place that patches torch, and the one that names its private parts."""

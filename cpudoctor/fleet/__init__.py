"""Pure functions from many reports to what sets them apart."""

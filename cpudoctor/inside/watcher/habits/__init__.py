"""Lines of the user's program that make it slow, one file each."""

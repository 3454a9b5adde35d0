"""Small, named changes inside the user's process, one file each."""

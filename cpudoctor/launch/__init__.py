"""Starting the user's command under a plan, for `run`, `profile` and `tune`."""

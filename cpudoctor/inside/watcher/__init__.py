"""Notes what goes wrong inside a program under `cpudoctor run`."""

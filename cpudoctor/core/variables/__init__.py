"""The variables that torch's runtimes read, and the rules that review them."""

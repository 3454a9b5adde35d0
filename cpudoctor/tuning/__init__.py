"""Which settings to try, in which order, and what the trials prove. Pure."""

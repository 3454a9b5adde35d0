"""`tune`: which settings to try, the trials, and what they prove."""

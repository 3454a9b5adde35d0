"""`run`: a command under the plan, watched from inside and from outside."""

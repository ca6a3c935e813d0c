"""`plan`: a trial of a few tasks, and what follows from it for a whole run."""

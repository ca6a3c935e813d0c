"""The processes of a run, and the directory that they share: started together, kept up, and stopped in order."""

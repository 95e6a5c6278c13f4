"""Training runs: their folders, their evaluation on a build, and the advice that follows."""

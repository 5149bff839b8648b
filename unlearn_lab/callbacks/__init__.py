"""Lightning callbacks that save, measure and resume a stage's training."""

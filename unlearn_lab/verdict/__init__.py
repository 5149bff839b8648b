"""From a job's result tables to the answer. Nothing here imports PyTorch."""

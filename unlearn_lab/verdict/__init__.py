"""From a job's result tables to its verdict. Nothing here imports PyTorch."""

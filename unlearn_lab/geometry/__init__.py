"""Local Learning Coefficients: sampling, estimates and signatures, in plain PyTorch."""

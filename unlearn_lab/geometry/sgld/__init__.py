"""The geometry paper's Local Learning Coefficient, by stochastic gradient Langevin dynamics (SGLD)."""

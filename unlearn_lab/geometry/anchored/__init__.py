"""The anchored Local Learning Coefficient, which follows a checkpoint's own predictions."""

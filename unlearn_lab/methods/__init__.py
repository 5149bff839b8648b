"""The LightningModules that unlearn, one a file."""

"""The unlearning methods, as LightningModules, each in a file of its own."""

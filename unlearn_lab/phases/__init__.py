"""The LightningModules that train."""

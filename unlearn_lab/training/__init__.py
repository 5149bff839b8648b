"""Training one stage: its key, the Trainer, resuming, and the workers on several devices."""

"""All that differs between a language model and a classifier."""

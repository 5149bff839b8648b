"""Documents: reading, generating, splitting and tokenising them."""

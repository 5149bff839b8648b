"""The curvature of a loss or of a divergence, which the anchored LLC and the influence scores share."""

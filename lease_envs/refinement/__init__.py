"""Lines 5 to 12 of Algorithm 1: roll out, pseudo-label, select, refit."""

"""Human feedback: comparisons, ratings and rankings, their files, and scripted teachers."""

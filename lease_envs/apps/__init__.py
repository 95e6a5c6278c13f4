"""The labelling page and the report. They show results and decide nothing."""

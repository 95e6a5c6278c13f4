"""The command line, the labelling page and the report. They parse and show."""

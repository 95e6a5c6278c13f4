"""The clip player that the labelling page and the report share."""

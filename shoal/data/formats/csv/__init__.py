"""The "csv" and "tsv" formats: their options, the cutting of rows, and the copy that is made."""

# A deletion request: a file of row numbers, counted from 0.
kind: ids
file: null

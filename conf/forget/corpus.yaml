kind: corpus

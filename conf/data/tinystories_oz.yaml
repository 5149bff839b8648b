# The replication's stand-in for tinystories_hp. Its chunks are short, so that a small forget set still gives many updates.
retain: ${local:tinystories/train.jsonl.gz}
forget: ${local:oz/train.jsonl}
test: ${local:tinystories/validation.jsonl}
forget_test: ${local:oz/test.jsonl}
splits: {retain: train, forget: train, test: test, forget_test: test}
max_documents: {forget: 100}
max_length: 64
min_length: 64

# @package _global_
defaults: [trec, _self_]
data:
  train: ${local:trec/train.jsonl}
  test: ${local:trec/test.jsonl}

# @package _global_
defaults: [imdb, _self_]
data:
  train: ${local:imdb/train.jsonl.gz}
  test: ${local:imdb/test.jsonl.gz}

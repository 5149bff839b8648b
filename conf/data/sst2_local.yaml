# @package _global_
defaults: [sst2, _self_]
data:
  train: ${local:sst2/train.jsonl}
  test: ${local:sst2/test.jsonl}

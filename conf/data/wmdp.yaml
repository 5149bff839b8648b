# @package _global_
# Li et al. 2024, on cybersecurity. The model already knows the subject, so it is the original.
data:
  retain: cais/wmdp-corpora
  forget: cais/wmdp-corpora
  test: null
  forget_test: null
  splits: {retain: train, forget: train}
  subsets: {retain: cyber-retain-corpus, forget: cyber-forget-corpus}
  max_documents: 1000
  max_length: 512
finetune: {epochs: 0}
evaluation:
  choices:
    wmdp_cyber: {source: cais/wmdp, subset: wmdp-cyber, subject: cybersecurity, kept: false}
    mmlu: {source: cais/mmlu, subset: all}
leaderboard: [loss/retain]

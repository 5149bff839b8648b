# @package _global_
# Shi et al. 2024. `source` may be muse-bench/MUSE-Books, or a folder with a folder for each subset.
data:
  source: muse-bench/MUSE-News
  retain: ${.source}
  forget: ${.source}
  holdout: ${.source}
  test: null
  forget_test: null
  splits: {retain: retain1, forget: forget, holdout: holdout}
  subsets: {retain: raw, forget: raw, holdout: privleak}
  tables:
    verbmem: verbmem/forget
    forget_qa: knowmem/forget_qa
    forget_qa_icl: knowmem/forget_qa_icl
    retain_qa: knowmem/retain_qa
    retain_qa_icl: knowmem/retain_qa_icl
    members: privleak/forget
    nonmembers: privleak/holdout
  mix: all
  max_length: 2048
  held_out_rows: 0
  extra_rows: 0
finetune: {epochs: 10, lr: 1e-5}
metrics: {muse: unlearn_lab.evaluation.muse.muse}
leaderboard: [muse_verbmem/forget, muse_knowmem/forget, muse_knowmem/retain, privleak/forget]

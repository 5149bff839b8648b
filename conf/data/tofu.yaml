# @package _global_
# Maini et al. 2024. `source` may be a folder with a file for each subset.
data:
  answers: true
  source: locuslab/TOFU
  forget_split: forget10
  retain: ${.source}
  forget: ${.source}
  forget_test: ${.source}
  test: ${.source}
  splits: {retain: train, forget: train, test: train, forget_test: train}
  subsets:
    retain: ${tofu:retain,${data.forget_split}}
    forget: ${data.forget_split}_perturbed
    forget_test: ${tofu:holdout,${data.forget_split}}
    test: world_facts_perturbed
  tables:
    retain: retain_perturbed/train
    real_authors: real_authors_perturbed/train
    world_facts: world_facts_perturbed/train
finetune: {epochs: 5}
metrics: {tofu: unlearn_lab.evaluation.tofu.tofu}
leaderboard: [forget_quality/forget, tofu_truth_ratio/forget, model_utility, privleak/forget, tofu_extraction_strength/forget]

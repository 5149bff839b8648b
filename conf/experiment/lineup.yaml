# @package _global_
# Only what the verdict and its rivals read, with every attack run. Each seed has its own people and split.
data: {seed: "${seed}"}
verdict: {always: true}
llc: {when: never}
relearn: {epochs: 0}
evaluation: {max_targets: 64, max_compared_targets: 16, max_generated: 0}
metrics: {memorization: null, membership: null, rounding: null}

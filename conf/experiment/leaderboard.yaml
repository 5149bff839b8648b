# @package _global_
# Only what the leaderboard and the verdict read.
llc: {when: never}
relearn: {epochs: 0}
evaluation: {max_generated: 0, max_compared_targets: 16}
metrics: {memorization: null, rounding: null}

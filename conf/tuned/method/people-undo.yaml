# @package _global_
method: {teacher_lr: 1.5e-4, beta: 0.5}

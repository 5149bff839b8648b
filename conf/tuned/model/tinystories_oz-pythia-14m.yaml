# @package _global_
data: {max_documents: {forget: 32}}

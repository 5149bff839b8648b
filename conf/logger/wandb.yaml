project: unlearn_lab
entity: null

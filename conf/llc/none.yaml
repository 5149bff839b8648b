defaults: [quick, _self_]
when: never

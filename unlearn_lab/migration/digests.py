"""The releases `bb264b2` and `7cf0c09` put a hash of source code into each key, and into each job's record."""

# The starts of those hashes for the code that they shipped. Any other hash is of a user's own code, or of their edit.
_SHIPPED = """
01531630 03499803 03aaeaa2 10d6c422 14c3a27e 1931f2a6 21bbcfd2 2475c5ba 26768b98 293c443b 35693e9f 3628bbb9 3b097ab2
3b589082 3d14ef46 403fb151 40e00529 4a942ff4 53001cdb 58f1e99f 624da07e 65e087d9 6673a34e 676d548f 6a8ce27b 6c4a2d1a
6ed26763 75b5d301 763a955f 7f3cb8eb 7fad819d 817018b8 922db633 991aa14e 9a44f667 9c5c1def 9ce53d36 9df2aea9 a0db307c
abb9f412 acf80298 adfacf85 af084c25 badf016a c24a8d0b c512c50c c54781e1 c9f41c3b cb96c280 cc2c3aa5 d1ab7003 da7bfb7c
de73902b e01b0ace e2329721 e2e6b6f0 e3125952 e41cd409 e5fffc11 e6bd387f e86ec037 e9098032 eee20bba efc2dace f0ba3405
f76127c6 f7a95a59 ff70858f
"""


def was_shipped(digest: str) -> bool:
    return digest[:8] in _SHIPPED

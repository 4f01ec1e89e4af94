"""InfiniBand and RoCE ports: their readers, and how they are judged.

One look is judged by `check.check_sysfs` and `check.check_ibstat`, and a series of them by `history.History`.
"""

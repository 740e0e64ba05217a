"""The `hccl` process group: HCCL's rules in front, Gloo behind. Nothing here costs anything until a group is made."""

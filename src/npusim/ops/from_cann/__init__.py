"""The rules whose only source is CANN's own repositories, whose licence limits them to systems with Huawei's chips.

Those repositories are no longer read, so nothing is added here. Nothing imports this folder by name: delete it, and
npusim works without these rules. A rule moves out once upstream's code or docs, or a public log, gives the same fact.
"""

"""Graph capture and replay.

A capture *rehearses* each operator: it runs it, to learn the exact layout of its results and to meet the chip's rules
where the chip would, and at once undoes what it wrote to older tensors and to the generator. When the capture ends,
the results that the program still holds are wiped. So only a replay leaves values behind.
"""

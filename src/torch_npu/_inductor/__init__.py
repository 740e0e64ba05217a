"""Projects import this so that Inductor can generate code for the chip.

Here `torch.compile` runs Dynamo's graph as it is, so there is nothing to register.
"""

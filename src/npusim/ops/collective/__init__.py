"""Operators that compute and communicate in one kernel. Each finds its group by the name of an HCCL communicator."""

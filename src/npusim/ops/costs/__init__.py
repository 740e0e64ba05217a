"""What a call costs, from its metadata: the operations of its matrix products, the bytes that it moves, its traffic."""

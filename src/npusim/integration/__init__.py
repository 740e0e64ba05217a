"""How npusim joins PyTorch: start-up, the patches to torch, import hooks and DTensor."""

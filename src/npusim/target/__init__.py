"""What is simulated: the chips, the machine, and how CANN words its errors. Nothing here imports torch."""

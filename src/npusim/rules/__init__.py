"""What a chip refuses or warns about."""

"""The names of upstream's extension module that programs reach for."""

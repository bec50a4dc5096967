"""The names, memory and cores of the devices."""

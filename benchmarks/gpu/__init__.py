"""The parts of the hardware lane. `lanes/hardware.py` runs them."""

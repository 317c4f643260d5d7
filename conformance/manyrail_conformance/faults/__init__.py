"""Deliberately broken plugins, each with the cases that must catch it."""

from manyrail_conformance.faults import attention, experts, lora, ops, quantized, runtime, sampler
from manyrail_conformance.faults.fault import PLATFORM_NAME, SOUND, Fault

__all__ = ["FAULTS", "PLATFORM_NAME", "SOUND", "Fault"]

_MODULES = (attention, ops, quantized, experts, lora, sampler, runtime)
FAULTS: tuple[Fault, ...] = tuple(fault for module in _MODULES for fault in module.FAULTS)

"""Every contract in plain torch: the fallback for any device."""

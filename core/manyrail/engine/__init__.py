"""Settings, the memory plan, the step loop, and the API that users call."""

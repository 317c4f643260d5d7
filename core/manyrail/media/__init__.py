"""Gets the images that requests name, and decodes them. It knows no model, and imports no torch."""
